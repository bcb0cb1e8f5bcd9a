"""What elf adds to a `checkpoint-N` folder, so that a resume at another size goes on with the same run."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import elf
from elf._frameworks.batching import Batching

FILE, FORMAT_VERSION = "elf.json", 1


@dataclass
class Record:
    batching: Batching | None = None
    runs: dict[str, str] = field(default_factory=dict)  # the run's name in each tracker

    @classmethod
    def read(cls, folder: str | None) -> Self:
        """Empty for a checkpoint that the stock Trainer has written."""
        if folder is None or not (path := Path(folder, FILE)).exists():
            return cls()
        try:
            values = json.loads(path.read_bytes())
            if values["format"] > FORMAT_VERSION:
                raise elf.CheckpointError(f"{path} is of a later release of elf, in format {values['format']}")
            return cls(Batching(**values["batching"]), values["runs"])
        except (ValueError, KeyError, TypeError) as error:
            raise elf.CheckpointError(f"{path} is damaged: {error!r}") from None

    def write(self, folder: str) -> None:
        assert self.batching
        Path(folder).mkdir(parents=True, exist_ok=True)
        values = {"format": FORMAT_VERSION, "batching": self.batching._asdict(), "runs": self.runs}
        Path(folder, FILE).write_text(json.dumps(values))
