"""Finding misspelt options among those that a function takes as `**options`."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from elf_proto._errors import UsageError


def refuse_unknown(given: Iterable[str], function: Callable[..., Any], passes_to: Callable[..., Any]) -> None:
    parameters = [*inspect.signature(function).parameters.values(), *inspect.signature(passes_to).parameters.values()]
    known = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    known = [name for name in known if not name.startswith("_")]
    for name in given:
        if name not in known:
            advice = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1))
            raise UsageError(f"{function.__name__}() has no option {name!r}{advice}")
