"""Gets each member the samples of its share: from its own windows, or from a member that has read them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elf._data.streams import wire
from elf._data.streams.rotation import Piece
from elf._data.streams.supply import Supply

_UNSENT = "a stream's samples cannot be sent between workers, so this one reads those of its share again"
_ADVICE = "that is slow, and makes the others wait: yield arrays, text, numbers, or picklable objects of one kind"


def hand_out(supply: Supply, pieces: Sequence[Piece], spans: Mapping[int, range]) -> list[Any]:
    """Returns this member's samples. `spans` are the ranks' places in order; fillers follow, from the first place."""
    peers, own, any_is_sent = supply.peers, [], False
    outgoing = defaultdict(list)
    for rank, piece in _divide(pieces, spans):
        sender = rank if rank in piece.holders else piece.holders[rank % len(piece.holders)]
        any_is_sent |= sender != rank
        if rank == peers.rank:
            own.append((sender, piece))
        elif sender == peers.rank:
            outgoing[rank].append(supply.samples(piece))
    incoming: dict[int, Iterator[list[Any]]] = {}
    if any_is_sent:
        payloads = [_packed(outgoing[rank]) if rank in outgoing else b"" for rank in range(peers.size)]
        messages = peers.exchange_each("the samples of a stream", payloads)
        for sender in {sender for sender, _ in own} - {peers.rank}:
            try:
                incoming[sender] = iter(supply.classes.loads(messages[sender]))
            except Exception as error:
                supply.warnings.once(_UNSENT, _ADVICE, reason=str(error) if messages[sender] else "no pickle")
    samples = []
    for sender, piece in own:
        samples += next(incoming[sender]) if sender in incoming else supply.samples(piece)
    return samples


def _divide(pieces: Sequence[Piece], spans: Mapping[int, range]) -> Iterator[tuple[int, Piece]]:
    following, rest, place = iter(pieces), None, 0
    for rank, span in spans.items():
        if span and span.start < place:  # a filler's
            following, rest = iter(pieces), None
        wanted, place = len(span), span.stop if span else place
        while wanted:
            piece, rest = rest or next(following), None
            if (stop := piece.start + wanted) < piece.stop:
                piece, rest = piece._replace(stop=stop), piece._replace(start=stop)
            wanted -= piece.stop - piece.start
            yield rank, piece


def _packed(samples: list[list[Any]]) -> bytes:
    try:
        return wire.dumps(samples)
    except Exception:  # pickle raises several kinds
        return b""
