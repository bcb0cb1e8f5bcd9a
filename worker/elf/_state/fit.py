"""What a checkpoint is to the phase that this script is in: its own, behind it, or another job's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elf._data.source import BatchSource
from elf._state.resume import Summary
from elf_proto import elf_pb2 as pb
from elf_proto._description import difference, trait_difference
from elf_proto._errors import Refused


class Phase(NamedTuple):
    """One call of `steps()`."""

    number: int
    source: BatchSource
    final: bool
    seed: int

    @property
    def is_only(self) -> bool:
        return self.final and not self.number

    def name(self, setting: str) -> str:
        """So that it is never compared with another phase's."""
        return f"in phase {self.number}, {setting}" if self.number else setting


def check_fit(phase: Phase, description: Mapping[str, str], saved: Summary) -> None:
    values = saved.values
    found = difference(description, values["description"], "the checkpoint")
    if not found and 0 < phase.number <= values["phase"]:
        found = difference(phase.source.describe(), values["phases"][phase.number]["data"], "the checkpoint")
        found = found and phase.name(found)
    if not found and phase.final and phase.number < values["phase"]:
        found = f"it is in phase {values['phase']}, but phase {phase.number} is this script's last, with final=True"
    if found and saved.is_fork:
        advice = "To go on with other data or options, end this phase at that step, with final=False, and add another"
        raise Refused(f"resume_from, {saved.where}, does not fit this script: {found}. {advice}")
    if found:
        raise Refused(f"the checkpoint in {saved.where} is another job's (one job a folder): {found}")


def is_over(phase: Phase, saved: Summary) -> bool:
    """Whether another phase follows, and the checkpoint is at this one's end or beyond."""
    values, source = saved.values, phase.source
    if phase.final or values["phase"] != phase.number:
        return not phase.final and values["phase"] > phase.number
    own = source.state_dict()
    source.load_state_dict(values)
    try:
        return bool(values.get("ended_early")) or source.exhausted
    finally:
        source.load_state_dict(own)


def goes_further(phase: Phase, saved: Summary) -> bool:
    """Whether this script has more to train than the one that finished with that checkpoint."""
    values = saved.values
    if values["phase"] != phase.number or "phases" not in values:
        return bool(values["phase"] < phase.number)
    theirs = values["phases"][-1]
    has_higher_limit = any(own > other for own, other in zip(phase.source.limits, theirs["limits"], strict=True))
    return has_higher_limit or (theirs["final"] and not phase.final)


def saved_fingerprints(saved: Summary) -> list[pb.Trait]:
    return [pb.Trait(name=n, value=v, numbers=rest) for n, v, *rest in saved.values.get("fingerprints", ())]


def change_in_data(samples: Sequence[pb.Trait], source: BatchSource, saved: Summary) -> str | None:
    """`source` is at the checkpoint's position."""
    if found := trait_difference(samples, saved_fingerprints(saved), "the checkpoint's run"):
        return found
    if (next_batch := saved.values.get("next_batch")) and not source.exhausted:
        own = source.upcoming().description
        return difference(own, next_batch, "the checkpoint's run") if own.keys() == next_batch.keys() else None
    return None
