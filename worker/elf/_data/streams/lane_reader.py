"""Reads one lane's windows: in order, or from any window that the job knows."""

from elf._base.seeding import derive_seed
from elf._data.shuffle import permutation
from elf._data.streams.packed import packed
from elf._data.streams.shard import OpenShard, Pulse, ReadError, Reading, Work, patiently
from elf._data.streams.windows import Window, WindowId, WindowInfo, mark
from elf_proto._errors import DataError

REPEATABLE = (
    "A stream must give the same samples each time that it is read, in every process. Keep nothing from one call of "
    "read, transform or map to the next, draw only from transform's generator or the global ones, and leave "
    "shuffling and dividing to elf"
)
_INEXACT = (
    "load_state_dict has not brought the reader back to the same records, so its shards are replayed",
    "put all of its position in state_dict, buffers included",
)
_ON_THREADS = (
    "a mixture draws random numbers, and has a map or a filter before interleave_datasets, which runs on a thread",
    "elf cannot seed that: if it is what draws, the samples depend on who reads them, so put it after the mixing",
)


def cut_short(name: str, records: int, before: int) -> DataError:
    return DataError(
        f"{name} ends at record {records}, but had {before} or more records when it was read before: restore it. "
        "To leave records out, do so in transform"
    )


class LaneReader:
    def __init__(self, reading: Reading, pulse: Pulse) -> None:
        self._reading, self._size, self._pulse = reading, reading.spec.window, pulse
        self._shard: OpenShard
        self._at: WindowId | None = None  # the window that `_shard` is about to read, unless it is within one
        self._seeks_wrongly = False

    def read(self, wanted: WindowId, anchor: WindowInfo | None, *, may_block: bool) -> Work[Window]:
        """`anchor` is what is known of that window, or else of the one before it. A shard's first needs none.

        Unless it `may_block`, a reader whose seek is one long call is replayed instead.
        """
        return patiently(lambda: self._attempt(wanted, anchor, may_block), self._pulse)

    def _attempt(self, wanted: WindowId, anchor: WindowInfo | None, may_block: bool) -> Work[Window]:
        if anchor and anchor.id == wanted:
            return (yield from self._read_again(anchor, may_block))
        if not wanted.number:
            self._open(wanted)
        elif self._at != wanted:  # only a known window can show that the way here was right
            assert anchor
            yield from self._read_again(anchor, may_block)
        return (yield from self._read(wanted))

    def _read_again(self, known: WindowInfo, may_block: bool) -> Work[Window]:
        seeks = bool(known.state) and not self._seeks_wrongly and self._at != known.id
        if seeks and not may_block and self._would_block(known.id):
            seeks = False
        if seeks and (window := (yield from self._read_after_seek(known))):
            return window
        yield from self._skip_to(known)
        window = yield from self._read(known.id)
        if not window.info.matches(known):
            self._judge_difference(window, known)
        elif seeks and self._shard.can_seek:
            window.warnings.append(_INEXACT)
        return window

    def _would_block(self, window: WindowId) -> bool:
        if not (self._at and self._at.shares_shard(window)):
            self._open(window)
        return self._shard.seeks_by_reading

    def _read_after_seek(self, known: WindowInfo) -> Work[Window | None]:
        """None unless that gives the known window."""
        assert known.state
        self._open(known.id)
        if not self._shard.can_seek:
            return None
        self._at = None
        try:
            self._shard.seek(known.state, known.id.number * self._size)
            self._shard.has_drawn = known.has_drawn
            window = yield from self._read(known.id, state=known.state)
            if window.info.matches(known):
                return window
            self._seeks_wrongly = not known.may_differ
        except ReadError as error:
            if isinstance(error.__cause__, OSError):
                raise
        self._at = None
        return None

    def _skip_to(self, known: WindowInfo) -> Work[None]:
        if not (self._at and self._at.shares_shard(known.id) and self._at <= known.id):
            self._open(known.id)
        shard, self._at, start = self._shard, None, known.id.number * self._size
        while shard.record < start:
            shard.begin_window(with_state=False)
            if len((yield from shard.read(self._size))) < self._size:
                raise cut_short(shard.name, shard.record, start + known.records)

    def _judge_difference(self, window: Window, known: WindowInfo) -> None:
        self._at, at = None, self._at
        name, start = self._shard.name, known.id.number * self._size
        if window.info.records < known.records:
            raise cut_short(name, start + window.info.records, start + known.records)
        what = f"{self._reading.describe(known)} have given other samples than before"
        if self._reading.check and not known.may_differ:
            raise DataError(f"{what}. {REPEATABLE}. If you have changed the data on purpose, pass check_data=False")
        window.warnings.append(("going on with data that has changed", f"{what}: some may count twice, or not at all"))
        self._at = at

    def _open(self, window: WindowId) -> None:
        self._at = None
        self._shard = OpenShard(self._reading, window.epoch, self._reading.shard_of(window), self._pulse)
        self._at = window._replace(number=0)

    def _read(self, wanted: WindowId, state: str | None = None) -> Work[Window]:
        """Pass the `state` that was just loaded: until it has been read from, a reader may not give that back."""
        shard, reading, self._at = self._shard, self._reading, None
        state = shard.begin_window(with_state=state is None) or state or ""
        records = yield from shard.read(self._size)
        count, digest = len(records), [mark(records)]  # first, since a transform may change them
        in_full = [mark(records, every=True)] if shard.needs_full_check else []  # compared only where both have it
        samples = shard.transform(records)
        digest += [mark(samples if reading.spec.transform else []), *in_full]
        if reading.shuffle:
            samples = [samples[i] for i in permutation(len(samples), derive_seed(reading.seed, "window", *wanted))]
        state = state if shard.can_seek_here else None
        info = WindowInfo(wanted, count, len(samples), count < self._size, state, digest, shard.has_drawn)
        self._at = None if info.ends_shard else info.next_id
        kept = packed(samples) if reading.spec.lanes > 1 else samples
        return Window(info, kept, [_ON_THREADS] if shard.draws_on_threads else [])
