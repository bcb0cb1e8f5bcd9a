"""The controller's SQLite file, for tests that open or spoil one."""

import sqlite3
from contextlib import closing
from pathlib import Path

_FORMAT_1 = Path(__file__).parents[1] / "data" / "state-format-1.sql"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def format_1_file(folder):
    """A state file as the first release wrote it."""
    run_sql(folder / "state", _FORMAT_1.read_text())
    return folder / "state"
