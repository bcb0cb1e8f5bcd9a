"""Warnings about a program, which would otherwise be repeated in every step."""

from typing import Any

from structlog.typing import FilteringBoundLogger


class Warnings:
    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log = log
        self._given: set[str] = set()

    def __contains__(self, event: str) -> bool:
        return event in self._given

    def once(self, event: str, advice: str, **fields: Any) -> None:
        if event not in self._given:
            self._given.add(event)
            self._log.warning(event, **fields, advice=advice)
