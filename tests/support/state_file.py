"""The controller's SQLite file, for tests that open or spoil one."""

import sqlite3
from contextlib import closing
from pathlib import Path

_DATA = Path(__file__).parents[1] / "data"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def stored_file(folder, version):
    """A state file as the first code with that format wrote it."""
    run_sql(folder / "state", (_DATA / f"state-format-{version}.sql").read_text())
    return folder / "state"
