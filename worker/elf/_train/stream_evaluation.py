"""An evaluation on a stream: in each turn, every member takes one of the next micro-batches."""

import json
from collections.abc import Callable, Sequence

from elf._base.seeding import derive_seed
from elf._comm.group import Group
from elf._data.streams.hand_out import hand_out
from elf._data.streams.lane_reader import REPEATABLE
from elf._data.streams.loader import StreamLoader
from elf._data.streams.rotation import Piece, Position
from elf._data.streams.supply import Peers
from elf._train.evaluation import Results
from elf_proto import elf_pb2 as pb
from elf_proto._description import trait_difference
from elf_proto._errors import UsageError


class _Alone:
    rank, size = 0, 1

    def exchange(self, call: str, payload: bytes = b"") -> list[bytes]:
        return [payload]

    def exchange_each(self, call: str, payloads: Sequence[bytes]) -> list[bytes]:
        return list(payloads)


class StreamEvaluation:
    """After a failure some members may be a turn ahead of the rest, who then take that turn's results from them."""

    def __init__(self, loader: StreamLoader, size: int, results: Results) -> None:
        self._loader, self._supply, self._size, self._results = loader, loader.supply, size, results
        self._spec, self._seed = loader.reading.spec, loader.reading.seed
        self._position = Position.at_start(0, self._spec.shards, self._spec.lanes)
        self._last_turn = range(0)  # the numbers of its micro-batches
        self._traits: list[pb.Trait] | None = None

    def run(self, group: Group, progress: Callable[[], None]) -> None:
        call = f"trainer.evaluate() of a stream in micro-batches of {self._size}"
        turns = group.exchange(call, json.dumps([self._last_turn.start, self._last_turn.stop]).encode())
        self._compare_data(group)
        newest = max((range(*json.loads(each)) for each in turns), key=lambda turn: turn.stop)
        if len(set(turns)) > 1:
            is_ahead = self._last_turn == newest
            self._results.share(group, "the results of an evaluation", newest if is_ahead else ())
            positions = group.exchange("a stream's position", json.dumps(self._position.plain()).encode() * is_ahead)
            self._position, self._last_turn = Position.of(json.loads(next(filter(None, positions)))), newest
        self._take_turns(group, progress)

    def start_over(self) -> None:
        self._results.clear()
        self._position, self._last_turn = Position.at_start(0, self._spec.shards, self._spec.lanes), range(0)

    def run_alone(self, progress: Callable[[], None]) -> None:
        self._take_turns(None, progress)

    def _compare_data(self, group: Group) -> None:
        if self._traits is None:
            self._traits = self._loader.fingerprint() if self._loader.needs_fingerprint else []
        described = [pb.Trait(name=name, value=value) for name, value in self._spec.describe().items()]
        own = pb.Hello(traits=[*described, *self._traits]).SerializeToString()
        first, *others = (pb.Hello.FromString(each).traits for each in group.exchange("a stream's start", own))
        for rank, traits in enumerate(others, 1):
            if found := trait_difference(traits, first, "rank 0's"):
                group.raise_together(UsageError(f"rank {rank} evaluates on other data: {found}. {REPEATABLE}"))

    def _take_turns(self, group: Group | None, progress: Callable[[], None]) -> None:
        peers: Peers = group or _Alone()
        supply, replica_size = self._supply, group.replica_size if group else 1
        supply.begin(peers, self._position)
        while supply.has(1):
            pieces, spans = self._cut_turn(peers.size)
            turn = range(self._last_turn.stop, self._last_turn.stop + len(spans))
            own = turn[peers.rank : peers.rank + 1]
            spans |= dict.fromkeys(range(len(turn), len(turn) + -len(turn) % replica_size), spans[0])  # fillers
            samples = hand_out(supply, pieces, spans)
            for number in own or turn[: peers.rank in spans]:
                progress()
                if replica_size > 1 or number not in self._results:
                    batch = self._loader.collate(samples, derive_seed(self._seed, "load", number))
                    self._results.compute(number, batch, is_filler=not own)
            if group and group.size > 1:
                self._results.share(group, "the results of an evaluation", own)
            self._position, self._last_turn = supply.position, turn
            supply.release(self._position)

    def _cut_turn(self, members: int) -> tuple[list[Piece], dict[int, range]]:
        pieces: list[Piece] = []
        spans, stop = {}, 0
        for rank in range(members):
            if batch := self._supply.cut(self._size):
                spans[rank] = range(stop, stop := stop + sum(piece.stop - piece.start for piece in batch))
                pieces += batch
        return pieces, spans
