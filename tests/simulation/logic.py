"""`Member`, loaded without the rest of `elf`, which would bring torch along."""

import runpy
from importlib.util import find_spec
from pathlib import Path

_member = runpy.run_path(str(Path(find_spec("elf").origin).parent / "_protocol/member.py"))
Member, Position = _member["Member"], _member["Position"]
