import textwrap

import pytest

from support.launching import PRELUDE


@pytest.fixture
def script(tmp_path):
    """Writes a script for `elf run`, which may use what `PRELUDE` defines."""

    def write(body):
        path = tmp_path / "my train.py"
        path.write_text(PRELUDE + textwrap.dedent(body))
        return path

    return write
