"""One process's part in a job, where several shard the model. Each is a member, and they keep each other in step.

FSDP's collectives cannot be interrupted, so siblings must run the same passes, though a failure reaches them at
different moments. Before a round, and before the user's code runs in one, each says where it is. They go on only when
all say the same. A ballot needs no such word, since the protocol gives every member one outcome.

A replica that has lost a process, or was evicted with the job's state, does not come back: its processes exit.
"""

import faulthandler
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from elf._base.fsdp import Sharding
from elf._base.signals import LeaveHandler
from elf._client.participant import PhaseIsOver
from elf._client.rendezvous import own_address
from elf._client.session import Session
from elf._comm.group import Group
from elf._comm.siblings import Siblings
from elf._protocol.member import Outcome
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CollectiveError, ControllerError, Evicted, UsageError

EXIT_SECONDS = 15.0  # from when the replica is known to be broken

_LOOK_SECONDS = 0.1  # between two words of a process that is waiting
_PARTING_SECONDS = 10.0  # for siblings to hear what one has heard from the controller
# What a process says before a round, unless it is the number of a generation whose group it has.
_WAITING, _BEHIND, _AGAIN, _FINISHING, _END = "waiting", "behind", "again", "finishing", "end"
_QUITTING = "quitting/0"
_CALLED_LEAVE = " and leave"


class ReplicaSession(Session):
    """A `Participant`. While `is_saving()`, a process of a broken replica is given more time."""

    def __init__(
        self, sharding: Sharding, requests: LeaveHandler, is_saving: Callable[[], bool], *arguments: Any, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._sharding, self._requests, self._is_saving = sharding, requests, is_saving
        self._siblings = Siblings(sharding.rank, sharding.size, self._patience)
        self._joins, self._parting_seconds = 0, _PARTING_SECONDS
        self._is_ending = self._has_parted = self._wants_to_queue = self._is_doomed = False

    # Joining

    def _find_controller(self) -> str:
        """With none named, the first process has one for all."""
        own = super()._find_controller() if self._settings.controller or not self._sharding.rank else ""
        siblings = self._sharding.exchange([own, socket.gethostname(), self._settings.name, uuid.uuid4().hex])
        first, host, self._name, self._identity = siblings[0]
        if not self._settings.controller and any(each[1] != host for each in siblings):
            raise UsageError("a replica on several hosts needs a controller: start `elf controller`, and name it")
        return own or str(first)

    def _connect(self) -> None:
        super()._connect()
        self._resources.enter_context(closing(self._siblings))
        self._siblings.connect(own_address(self._client, self._settings.host), self._sharding.exchange)

    def _hello(self, initial_workers: int) -> pb.Hello:
        hello, rank, size = super()._hello(initial_workers), self._sharding.rank, self._sharding.size
        hello.replica.CopyFrom(pb.Replica(id=f"{self._identity}-{self._joins}", name=self._name, rank=rank, size=size))
        return hello

    def _register(self, initial_workers: int, timeout: float, *, goes_further: bool = False) -> None:
        self._joins += 1
        self._is_ending = self._wants_to_queue = False
        super()._register(initial_workers, timeout, goes_further=goes_further)
        if self._member.lease and not (self._member.knows_replica or self.outcome):
            raise ControllerError("the controller is of an earlier release, which knows no replicas: upgrade it")

    def _is_too_late(self) -> bool:
        return str(True) in self._tell(str(super()._is_too_late()))

    def _queue_again(self, jobs_phase: int) -> None:
        """Its siblings may not have heard the job's phase. They are evicted, and then all ask again."""
        self._wants_to_queue = True
        self._log.info("joining again", reason=f"the job is in phase {jobs_phase}")
        self._membership.quit()

    def start_over(self, reason: str) -> None:
        raise Evicted(f"{reason}: start its replica again")

    # Rounds

    def _await_group(self, *, training: bool) -> tuple[Group | None, int]:
        began, ending_since = time.monotonic(), None
        while not (self._has_parted or self.must_finish):
            group, word = self._look(training, began)
            said = [each.partition("/") for each in self._tell(f"{word}/{self._bootstrap_kind}")]
            words = {each for each, _, _ in said}
            ending_since = (ending_since or time.monotonic()) if word in (_END, _AGAIN) else None
            is_overdue = bool(ending_since and time.monotonic() > ending_since + _PARTING_SECONDS)
            if word == _END and (words <= {_END} or is_overdue):
                self._has_parted = True
            elif not words or is_overdue:
                raise Evicted(self._loss())
            elif _FINISHING in words and not self.outcome:
                self.must_finish = True
            elif words == {_BEHIND}:
                raise PhaseIsOver
            elif words == {_AGAIN}:
                self._rejoin()
            elif group and words == {word}:
                return group, max(int(kind) for _, _, kind in said)
            elif group and any(each.isdecimal() and int(each) > group.generation for each in words):
                with suppress(CollectiveError):
                    group.fail("its replica has gone on to another generation", pb.Failure.PEER)
        return None, 0

    def _look(self, training: bool, began: float) -> tuple[Group | None, str]:
        """Waits a little for a group, and returns it with the word for its siblings."""
        group, until = None, time.monotonic() + _LOOK_SECONDS
        try:
            group = self._membership.await_group(training=training, began=began, until=until)
            word = str(group.generation) if group else self._last_word()
        except TimeoutError:
            word = _WAITING
        except PhaseIsOver:
            word = _BEHIND
        self._is_ending = word in (_END, _AGAIN)
        return group, word

    def _last_word(self) -> str:
        self._raise_if_stopped()
        if self._is_doomed or self._is_broken():
            raise Evicted(self._loss())
        return _AGAIN if (self._wants_to_queue or self.outcome is Outcome.EVICTED) and not self.leaving else _END

    def _rejoin(self) -> None:
        if self._has_parted or self.must_finish:
            raise Evicted(self._loss())
        reason = self._member.dismissal.reason if self._member.dismissal else "it was in another phase"
        self._count_join(reason)
        self._log.warning("evicted, and joining again", reason=reason)
        self._join_again()

    def meet_siblings(self, group: Group, place: str) -> None:
        word = f"{place} in generation {group.generation}/0"
        if set(self._tell(word)) != {word}:
            group.fail(f"its replica has not come to {place}", pb.Failure.PEER)

    def _tell(self, word: str) -> list[str]:
        """It also passes a call of `leave()` on, so that all loops end alike: the code after them has collectives."""
        with self._membership.waiting():
            said = self._siblings.exchange(word + _CALLED_LEAVE * self._requests.is_voluntary)
        if not self._requests.is_voluntary and any(each.endswith(_CALLED_LEAVE) for each in said):
            self._requests.leave_voluntarily()
        said = [each.removesuffix(_CALLED_LEAVE) for each in said]
        if _QUITTING in said and word != _QUITTING:
            self._doom(reason := "another process of this replica is quitting: start all of them again")
            raise Evicted(reason)
        return said

    def _patience(self) -> float:
        is_parting = self._is_ending or (self._newest and self.outcome)
        return self._parting_seconds if is_parting else self._settings.step_timeout

    # Endings

    def any_sibling(self, flag: bool) -> bool:
        while not (self._in_child or self._has_parted or self.outcome):
            if not (words := set(self._tell(f"{_FINISHING}/{flag:d}"))):
                raise Evicted(self._loss())
            if all(each.startswith(_FINISHING) for each in words):
                return f"{_FINISHING}/1" in words
        return flag

    def await_siblings_shards(self, group: Group, seconds: float) -> None:
        """One that is inside a collective of FSDP's does not answer."""
        if self._siblings.error is None and not self._has_parted:
            group.abort("a process of this replica is quitting")  # a sibling may be waiting in it
        self._is_ending, self._parting_seconds = True, _PARTING_SECONDS + seconds
        while not self._in_child and len(set(self._tell(_QUITTING))) > 1:
            pass
        if self._is_doomed:
            self._tell(_QUITTING)  # until the one that has the cause has told the controller, and gone
        self._is_ending = self._has_parted

    def finish(self) -> None:
        """The controller hears of it once all siblings have come here, and so have written their shards."""
        self.any_sibling(False)
        self._is_ending, self.must_finish = True, False
        super().finish()
        if not self._in_child:
            self._await_group(training=False)  # the controller may be in this process, and the others still need it

    def quit(self, exception: str | None = None) -> None:
        if self._newest and not self._in_child:
            self._watch_replica()  # if a sibling has gone, the exception is only a symptom
        super().quit(exception)

    def _is_broken(self) -> bool:
        if self.outcome is Outcome.EVICTED and self.is_holder and not self._has_parted:
            return True
        return bool(self._siblings.error) and not (self._is_ending or self.outcome)

    def _loss(self) -> str:
        if (dismissal := self._member.dismissal) and dismissal.kind == pb.Dismissal.EVICTED:
            return f"the job went on without this replica ({dismissal.reason}): start all of its processes again"
        return f"this replica has lost a process ({self._siblings.error or 'it has left'}): start all of them again"

    def _watch(self) -> None:
        super()._watch()
        if self._newest:
            self._watch_replica()

    def _watch_replica(self) -> None:
        self._siblings.probe()
        if self._is_broken() or (self.outcome is Outcome.FAILED and self.is_holder):
            self._doom(self._loss())
            self._membership.quit(pb.Failure(cause=pb.Failure.REPLICA, reason="its replica has lost another process"))
        elif self._gpu.fault:  # it has quit, perhaps from inside a collective
            self._doom(self._gpu.fault)
        if self._is_doomed and self._is_saving():
            self._set_exit_time()

    def _doom(self, reason: str) -> None:
        if not self._is_doomed:
            self._is_doomed = True
            self._log.error(f"exiting within {EXIT_SECONDS:g} s", reason=reason)
            self._set_exit_time()

    def _set_exit_time(self) -> None:
        """This needs no GIL, and still works while the interpreter shuts down and waits for a process group."""
        faulthandler.dump_traceback_later(EXIT_SECONDS, exit=True, file=2)
