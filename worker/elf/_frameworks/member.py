"""This worker's place in the job, as a framework's code asks for it at any time."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import elf

_JOBS_TRAINED: set[tuple[Any, Any]] = set()


class Member:
    """Before its first step a worker is by itself, and so its own leader."""

    def __init__(self) -> None:
        self.job: elf.Trainer | None = None
        self.is_in_step = False  # with the others, so that they make the same calls
        self._is_catching_up = False

    @property
    def is_leader(self) -> bool:
        return self.job.is_leader if self.job else not self._is_catching_up

    def on_leader(self, fn: Callable[[], Any]) -> Any:
        """Where the others do not come along, each worker runs `fn` for itself."""
        if self._is_catching_up:
            return None
        if self.job is None or not self.is_in_step:
            return fn()
        with self.by_itself():
            return self.job.on_leader(fn)

    def leaders(self, value: Any) -> Any:
        """The leader's value, or its own if the job has ended or gone on without this worker."""
        shared = self.on_leader(lambda: [value])
        return value if shared is None else shared[0]

    @contextmanager
    def by_itself(self) -> Iterator[None]:
        was, self.is_in_step = self.is_in_step, False
        try:
            yield
        finally:
            self.is_in_step = was

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Around code that the job has run earlier. The files that it wrote then must stay."""
        with self.by_itself(), replaced(self, _is_catching_up=True):
            yield


def is_running_elsewhere(options: Mapping[str, Any]) -> bool:
    """Whether the controller has this job, and this process has not trained it."""
    own = {name: each for name, each in options.items() if name not in ("checkpoint_dir", "resume_from")}
    return _job(options) not in _JOBS_TRAINED and bool(elf.job_config(lambda _: {}, **own))


def _job(options: Mapping[str, Any]) -> tuple[Any, Any]:
    return options.get("controller") or os.environ.get("ELF_CONTROLLER", "").strip(), options.get("job")


def refuse_second_run(options: Mapping[str, Any]) -> None:
    """With no controller named, each run is a job of its own."""
    if (job := _job(options)) in _JOBS_TRAINED:
        raise elf.UsageError(
            "this process has trained its job already, and a worker that joins could not follow a second train() or "
            "fit(): run that as a script of its own, from this one's checkpoint"
        )
    if job[0]:
        _JOBS_TRAINED.add(job)


def merged(options: Mapping[str, Any], **own: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options for `elf.Trainer`, with the adapter's `state` and `config` added."""
    for option, entries in own.items():
        if taken := sorted(entries.keys() & (options.get(option) or {}).keys()):
            raise elf.UsageError(f"{option}[{taken[0]!r}] is the adapter's own: choose another name")
    return {"progress": False, **options} | {name: {**(options.get(name) or {}), **own[name]} for name in own}


def require_same(before: Sequence[object], now: Sequence[object]) -> None:
    if list(map(id, before)) != list(map(id, now)):
        raise elf.UsageError(
            "the optimizer or a scheduler has been replaced in training, which a worker that joins could not follow: "
            "change its settings, or use SequentialLR"
        )


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """On that instance alone."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(earlier)
