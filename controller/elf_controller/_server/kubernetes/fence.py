"""A term's mark on an object, which no earlier term can write over, however long its host or its request is held up.

A claim names a version that was read before the Lease was last found to be this term's. Any later term claims the
object after that, which changes its version. So a claim lands before the later term's, or not at all.
"""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress

from elf_controller._server.kubernetes.api import Api, ApiError, Conflict, Object

_TERM_ANNOTATION = "elf-term"
_ATTEMPTS = 5  # others write too, such as a Pod's kubelet


class Superseded(ApiError):
    """A later term has taken over, or may have."""


class Fence:
    """`confirm` reads the Lease, and raises `Superseded` if a later term may have begun."""

    def __init__(self, api: Api, confirm: Callable[[], None]) -> None:
        self.api, self.confirm = api, confirm
        self.annotations = {_TERM_ANNOTATION: uuid.uuid4().hex}

    def has_marked(self, metadata: Object) -> bool:
        return self.annotations.items() <= dict(metadata.get("annotations", {})).items()

    def claim(self, path: str, version: str, labels: Mapping[str, str | None] = {}) -> Object:
        """Call `confirm` between reading `version` and this. Returns the object with the mark and those labels."""
        for _ in range(_ATTEMPTS):
            with suppress(Conflict):
                metadata = {"resourceVersion": version, "labels": labels, "annotations": self.annotations}
                return self.api.patch(path, {"metadata": metadata})
            version = self.api.get(path)["metadata"]["resourceVersion"]
            self.confirm()
        raise Conflict(f"PATCH {path} failed: something else keeps changing it")
