"""Which workers shard one model between them. A worker that takes part by itself is a replica of one."""

from collections import defaultdict
from collections.abc import Iterable

from elf_proto import elf_pb2 as pb


def replica_size(hello: pb.Hello) -> int:
    return hello.replica.size or 1


def identity(hello: pb.Hello) -> str:
    return hello.replica.id or hello.worker


def in_whole_replicas(hellos: Iterable[pb.Hello]) -> list[str]:
    """The workers whose siblings are all among these, in the order that they have in a generation."""
    replicas = defaultdict(list)
    for hello in hellos:
        replicas[identity(hello)].append(hello)
    workers = []
    for siblings in replicas.values():
        siblings.sort(key=lambda hello: hello.replica.rank)
        if all((each.replica.rank, replica_size(each)) == (rank, len(siblings)) for rank, each in enumerate(siblings)):
            workers += [hello.worker for hello in siblings]
    return workers


def size_difference(hello: pb.Hello, members: pb.Hello) -> str | None:
    ours, theirs = replica_size(hello), replica_size(members)
    if ours == theirs:
        return None
    return (
        f"the replica size, which is how many processes shard the model, is {ours} here, but {theirs} in the job: "
        "only a resume from a checkpoint can change that"
    )


class Replicas:
    """Of the workers that have said hello since the controller started. Nothing of it is stored."""

    def __init__(self) -> None:
        self._identities: dict[str, str] = {}
        self._workers: dict[str, list[str]] = {}

    def add(self, hello: pb.Hello) -> None:
        if hello.replica.id and hello.worker not in self._identities:
            self._identities[hello.worker] = hello.replica.id
            self._workers.setdefault(hello.replica.id, []).append(hello.worker)

    def remove(self, worker: str) -> None:
        if replica := self._identities.pop(worker, None):
            self._workers[replica].remove(worker)
            if not self._workers[replica]:
                del self._workers[replica]

    def of(self, worker: str) -> list[str]:
        """That worker and its siblings."""
        return list(self._workers[self._identities[worker]]) if worker in self._identities else [worker]
