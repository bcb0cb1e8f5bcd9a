"""What a user's shards are called: in errors, and where workers and checkpoints compare their lists."""

import dataclasses
import itertools
import os
import re
import reprlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_SIGNED = re.compile(r"[?&][^=&]*(sig|token|key|expires|credential)[^=&]*=", re.IGNORECASE)
_QUERY = re.compile(r"\?[^'\"\s]*=[^'\"\s]*")
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_MOST_ITEMS = 8  # a longer list holds records, which may be mended
_DEPTH = 3
_MOST_CHARS = 200


def name_of(shard: Any, number: int) -> str:
    """Without a URL's query, which may be a secret."""
    if not isinstance(shard, str | os.PathLike):
        shortener = reprlib.Repr()
        shortener.maxstring = shortener.maxother = _MOST_CHARS
        return f"shard {number} ({_QUERY.sub('', shortener.repr(shard))})"
    if "://" in (text := str(shard)) and "?" in text:
        return f"shard {number} ({text.partition('?')[0]!r})"
    return f"the shard {text!r}"


def checksum_of(shards: Sequence[Any]) -> int:
    """Without the folder that they share, which hosts may mount in different places."""
    words = [word for shard in shards for word in (*_words(shard, _DEPTH), "")]
    start = os.path.commonprefix([word for word in words if "/" in word]).rfind("/") + 1  # noqa: RUF071
    return zlib.crc32("\n".join(word[start:] if "/" in word else word for word in words).encode(errors="replace"))


def _words(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        yield text.partition("?")[0] if "://" in text and _SIGNED.search(text) else text  # a signature is renewed
    elif depth and (parts := _parts(value)) is not None:
        yield from (word for part in parts for word in _words(part, depth - 1))
    else:
        yield _ADDRESS.sub("", repr(value) if isinstance(value, range) else reprlib.repr(value))


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, list | tuple):
        return value if len(value) <= _MOST_ITEMS else value[:1]
    if isinstance(value, Mapping):
        return list(itertools.islice(value.values(), _MOST_ITEMS))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(path := getattr(value, "path", None), str | os.PathLike):  # as pyarrow's fragments have
        return [path]
    return [each for each in getattr(value, "__dict__", {}).values() if isinstance(each, str | os.PathLike)] or None
