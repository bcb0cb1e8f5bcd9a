"""The next generation while it is built in the background: who is in it, and whose fault a failed build is."""

from collections.abc import Collection

from elf_controller._core.outbox import Outbox
from elf_controller._core.record import Generation, JobRecord
from elf_controller._core.wait_list import WaitList
from elf_proto import elf_pb2 as pb


class Proposals:
    """A member's build can fail because of a joiner, as when both use one GPU. So the members then build a trial group
    by themselves, and only one that fails there as well is at fault.
    """

    def __init__(self, record: JobRecord, wait_list: WaitList, outbox: Outbox) -> None:
        self.open: Generation | None = None
        self._record, self._wait_list, self._outbox = record, wait_list, outbox
        self._building: set[str] = set()
        self._doubted: set[str] = set()  # members whose own builds have failed, with no other outcome since

    def propose(self, staying: Collection[str], replica_size: int) -> None:
        """Opens a proposal, if there is a change to make or a doubt to settle."""
        current = self._record.current.members
        trial = len(staying) > replica_size and any(worker in staying for worker in self._doubted)
        joiners = [] if trial else self._wait_list.next_joiners()
        if trial or joiners or 0 < len(staying) < len(current):
            stay = list(staying or current[:replica_size])  # the last holder hands over first
            self.open = self._record.new_generation(stay + joiners, len(stay))
            self._building = set(self.open.members)
            self._outbox.mark_dirty()
            self._outbox.notify(self.open.members)

    def withdraw(self) -> None:
        if self.open:
            self._outbox.notify(self.open.members)
            self.open, self._building = None, set()

    def hear(self, worker: str, status: pb.Status) -> Generation | None:
        """Returns the proposal if this worker has failed to build it, which withdraws it."""
        proposal = self.open
        if not (proposal and worker in self._building and status.built == proposal.number):
            return None
        self._building.remove(worker)
        if not status.HasField("build_failure"):
            return None
        self.withdraw()
        return proposal

    def convicts(self, worker: str, failure: pb.Failure, proposal: Generation) -> bool:
        """Whether this failure to build `proposal` proves the member that reports it to be at fault."""
        own = failure.cause == pb.Failure.OWN and worker in self._record.members
        proven = own and worker in self._doubted and not proposal.joiners
        self._doubted = self._doubted | {worker} if own and not proven else set()
        return proven

    def take_built(self) -> Generation | None:
        """The proposal, once all have built it, unless it was only a trial."""
        proposal = self.open
        if not proposal or self._building:
            return None
        self._doubted.clear()
        self.withdraw()
        return proposal if proposal.members != self._record.current.members else None
