"""One generation's communication: built on a thread, used by the training thread, and broken from any.

A group that has failed once is never used again. No wait here depends on the back end noticing a failure.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, Store

from elf._base.settings import Settings
from elf._comm.backends import Backend, BuildError, agree_on_build, build_backend, load_backend, prepare_device
from elf._comm.backends.nccl import BUILD_SECONDS
from elf._comm.backends.nccl_env import ConnectModeError
from elf._comm.control_channel import POLL_SECONDS, ControlChannel, PeerLost
from elf._comm.faults import FaultPlan, next_call_fails
from elf._comm.ring import ring_sum
from elf._comm.survey import Survey
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CollectiveError, ElfError

# Of what members say to each other. A job may mix releases, so each group speaks the lowest among its members.
VERSION = 2
# The calls of a member whose training loop is over. The others may be making any call.
ENDED, RAISED = "the end of the loop", "an exception out of the loop"

_ABORT_SECONDS = 10.0
_SYMPTOM_SECONDS = 0.5
_SCRIPTED = "a scripted failure"


class CallMismatch(CollectiveError):
    """The members made different calls. All of them get this."""


class LoopEnded(CollectiveError):
    """Some members made the call `ENDED` or `RAISED`, and some another. All get this, and the group is still sound."""

    def __init__(self, calls: Sequence[str]) -> None:
        super().__init__("a member has left its loop")
        self.calls = calls


class GroupCallbacks(NamedTuple):
    on_built: Callable[["Group", pb.Failure | None], None]  # from the group's thread, whether or not that worked
    on_failure: Callable[["Group", pb.Failure], None]  # from whichever thread was using it
    on_survey: Callable[["Group", list[int]], None] = lambda group, unreachable: None  # from the group's thread


class Group:
    """A process group and its control channel. Its attributes are for reading."""

    def __init__(
        self, assignment: pb.Seat, settings: Settings, faults: FaultPlan | None, callbacks: GroupCallbacks
    ) -> None:
        self.generation, self.rank = assignment.generation, assignment.rank
        self.size, self.holders = assignment.size, assignment.holders
        self.name, self.device, self.replica_size = settings.name, settings.device, settings.replica_size
        self.created = time.monotonic()
        self.ready = False
        self.version = VERSION
        self.error: str | None = None
        self.waiting = False  # for its peers
        self.waited_seconds = 0.0
        self._settings, self._faults, self._callbacks = settings, faults, callbacks
        self._surveys = assignment.survey
        self._deadline = self.created + BUILD_SECONDS
        self._abort_deadline = math.inf
        self._channel = ControlChannel(self.rank, self.size, self._check)
        self._backend: Backend | None = None
        self._in_use = threading.RLock()  # keeps the channel's descriptors from being closed under a wait
        self._broken, self._aborted = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def replicas(self) -> int:
        return self.size // self.replica_size

    @property
    def state_senders(self) -> dict[int, int]:
        """For each joiner's rank, the holder that sends it the job's state."""
        return {rank: rank % self.holders for rank in range(self.holders, self.size)}

    # From its build to its end

    def start(self, store: Store, host: str, patience: float) -> None:
        self._thread = threading.Thread(target=self._run, args=(store, host, patience), name="elf-group", daemon=True)
        self._thread.start()

    def abort(self, reason: str) -> None:
        """Returns at once. Waits on this group end, and its thread frees it."""
        self.error = self.error or reason
        if not self._broken.is_set():  # afterwards its thread closes the descriptors, whose numbers are then reused
            self._channel.interrupt()
            self._broken.set()

    @property
    def abort_hangs(self) -> bool:
        """Or the training thread's last call into the back end does."""
        return time.monotonic() > self._abort_deadline

    def freed(self, timeout: float = 0) -> bool:
        if self._thread and timeout:  # with none, this may be that very thread
            self._thread.join(timeout)
        return not (self._thread and self._thread.is_alive())

    def _run(self, store: Store, host: str, patience: float) -> None:
        failure = None
        try:
            if self.size > 1:
                self._build(store, host, patience)
        except Exception as error:
            failure = _diagnose(error)
            if failure.cause == pb.Failure.PEER:  # the first report ends the build for all, so let the cause go first
                self._broken.wait(_SYMPTOM_SECONDS)
        self.ready = not failure
        self._callbacks.on_built(self, failure)
        self._broken.wait()
        if self._backend:  # at once: on NCCL a later abort can hang the training thread's next forward pass
            self._abort_deadline = time.monotonic() + self._backend.abort_seconds
            self._backend.abort()
        self._aborted.set()
        with self._in_use:
            self._abort_deadline = math.inf
            self._channel.close()
            backend, self._backend = self._backend, None
        if backend:  # a traceback may hold it, but its group's destructor can block: run that here, outside the lock
            backend.close()

    def _build(self, store: Store, host: str, patience: float) -> None:
        if self._surveys:
            survey = Survey(store, self.rank, self.size, patience)
            self._channel.listen(store, host)
            survey.run(self._check, lambda unreachable: self._callbacks.on_survey(self, unreachable))
        self._channel.connect(store, host, patience)
        try:
            offer = prepare_device(self.device)
        except RuntimeError as error:
            raise BuildError(error) from None
        greetings = [each.partition(b" ") for each in self._channel.allgather(b"%d %s" % (VERSION, offer))]
        self._channel.stop_listening()
        self.version = min(int(version or 1) for version, _, _ in greetings)
        agree_on_build(self.device, [offer for _, _, offer in greetings], self.rank)
        try:
            load_backend(self.device)
            if self.version > 1:  # the back end's build cannot be interrupted, so enter it only when all are ready
                self._channel.allgather(b"")
            self._backend = self._build_backend(store, host)
        except (ElfError, TimeoutError, PeerLost):  # the store's or the channel's
            raise
        except Exception as error:
            self._channel.probe()  # if a peer is lost, that is the cause
            raise BuildError(error) from None

    def _build_backend(self, store: Store, host: str) -> Backend | None:
        return build_backend(store, self.rank, self.size, host, self._settings)

    # Failures

    def fail(self, reason: str, cause: pb.Failure.Cause.ValueType = pb.Failure.OWN) -> NoReturn:
        """Loses the batch, on every member."""
        raise CollectiveError(self._report(pb.Failure(cause=cause, reason=reason)))

    def _report(self, failure: pb.Failure) -> str:
        if not self.error:
            self._callbacks.on_failure(self, failure)
            self.abort(failure.reason)
        return self.error or failure.reason

    def inject_fault(self, operation: str) -> None:
        """Fails if the fault plan says so."""
        if self._faults and next_call_fails(self._faults, operation, self.rank):
            with suppress(CollectiveError):
                self._gather(_SCRIPTED, b"")  # wait for the peers, so that all lose the same batch
            self.fail(f"{_SCRIPTED} of {operation} on rank {self.rank}")

    def _check(self) -> None:
        if self.error:
            raise CollectiveError(self.error)
        if time.monotonic() > self._deadline:
            raise TimeoutError("its peers did not answer in time")

    @contextmanager
    def _guard(self, timeout: float | None = None) -> Iterator[None]:
        """Around each use: sets its deadline, and turns whatever goes wrong into the loss of the batch."""
        if self.error:
            raise CollectiveError(self.error)
        with self._in_use:
            began = time.monotonic()
            self._deadline = began + (timeout or self._settings.step_timeout)
            self.waiting = True
            try:
                self._check()
                yield
                if self.error:  # an aborted NCCL collective returns normally, with wrong data
                    raise CollectiveError(self.error)
            except (PeerLost, TimeoutError, RuntimeError) as error:
                raise CollectiveError(self._report(_diagnose(error))) from None
            finally:
                self.waiting = False
                self.waited_seconds += time.monotonic() - began

    @contextmanager
    def _unframed(self, what: str) -> Iterator[None]:
        """The same around messages that do not name their call."""
        try:
            with self._guard():
                yield
        except BaseException:  # such as a signal handler's: the peers would take the next message for data
            self._report(pb.Failure(cause=pb.Failure.OWN, reason=f"{what} was interrupted"))
            raise

    # Short messages, on the control channel

    def exchange(self, call: str, payload: bytes = b"", timeout: float | None = None) -> list[bytes]:
        """Every member's payload, in rank order, provided that all are making the same `call`."""
        head = call.encode() + b"\0"
        messages = self._gather(call, payload, timeout)
        if not all(message.startswith(head) for message in messages):
            calls = [message.partition(b"\0")[0].decode() for message in messages]
            if _SCRIPTED in calls:
                self.fail(f"{_SCRIPTED} on rank {calls.index(_SCRIPTED)}", pb.Failure.PEER)
            if ENDED in calls or RAISED in calls:
                raise LoopEnded(calls)
            self.fail_mismatch(calls)
        return [message[len(head) :] for message in messages]

    def exchange_each(self, call: str, payloads: Sequence[bytes]) -> list[bytes]:
        """The same with a payload for each rank, which only that one gets. In a group of version 2."""
        self.exchange(call)
        with self._unframed("an exchange"):
            return self._channel.alltoall(payloads)

    def fail_mismatch(self, calls: Sequence[str]) -> NoReturn:
        """Every member calls this with the same list, of what each rank asked for."""
        ranks = defaultdict(list)
        for rank, call in enumerate(calls):
            ranks[call].append(rank)
        sides = [f"rank {', '.join(map(str, those[:8]))}: {call}" for call, those in list(ranks.items())[:4]]
        reason = f"the members made different calls ({'; '.join(sides)})"
        self._await_peers()
        self._report(
            pb.Failure(cause=pb.Failure.OWN if len(ranks[calls[self.rank]]) == 1 else pb.Failure.PEER, reason=reason)
        )
        raise CallMismatch(reason)

    def raise_together(self, error: Exception) -> NoReturn:
        """For an error that all members have found. One that went at once could fail the others' attempt before it."""
        if self.size > 1 and self.version > 1:
            self._await_peers()
        raise error from None

    def _await_peers(self) -> None:
        """So that nobody breaks the group before everybody knows why."""
        with suppress(CollectiveError):
            self._gather("", b"")

    def _gather(self, call: str, payload: bytes, timeout: float | None = None) -> list[bytes]:
        messages = None
        try:
            with self._guard(timeout):
                messages = self._channel.allgather(call.encode() + b"\0" + payload)
        except CollectiveError:
            if messages is None:  # what did arrive is sound, even if the group broke just after
                raise
        return messages or []

    # Tensors. They are contiguous and on the group's device, and the group has several members.

    def _start(self, collective: str, *tensors: Any, options: Any) -> Any:
        with self._guard():
            assert self._backend
            options.timeout = self._backend.timeout
            return self._backend.start(collective, *tensors, options)

    def start_allreduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Any:
        options = dist.AllreduceOptions()
        options.reduceOp = op
        return self._start("allreduce", [tensor], options=options)

    def wait(self, works: Sequence[Any]) -> None:
        if not (works or self.error):
            return
        with self._guard():
            assert self._backend
            for work in works[-1:] if self._backend.runs_in_order else works:
                while not self._backend.poll(work):
                    self._check()
                    self._channel.probe()

    def allreduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        self.wait([self.start_allreduce(tensor, op)])

    def sum_on_channel(self, tensor: torch.Tensor) -> None:
        """For a CPU tensor, in a group of version 2."""
        self.exchange(f"a sum of {tensor.numel()} x {tensor.dtype}")
        with self._unframed("a sum"):
            ring_sum(self._channel, tensor, self.rank, self.size)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self.wait([self._start("broadcast", [tensor], options=options)])

    def allgather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        self.wait([self._start("_allgather_base", out, tensor, options=AllgatherOptions())])

    def send(self, tensors: Sequence[torch.Tensor], peer: int) -> None:
        self._transfer("send", tensors, peer)

    def receive(self, tensors: Sequence[torch.Tensor], peer: int) -> None:
        self._transfer("recv", tensors, peer)

    def confirm_receives(self) -> None:
        """Every member calls this. A sender's abort can end a receive normally, with wrong data, so hear from it."""
        if self.version > 1 and self._backend and self._backend.abort_spoils_data:
            self.exchange("the end of a transfer")

    def _transfer(self, direction: str, tensors: Sequence[torch.Tensor], peer: int) -> None:
        """On a thread, because in both back ends this can block until an abort works."""
        done: Future[None] = Future()
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        thread = threading.Thread(
            target=self._run_transfer,
            args=(direction, tensors, peer // self.replica_size, stream, done),
            name="elf-transfer",
            daemon=True,
        )
        try:
            with self._guard():
                thread.start()
                while not wait([done], POLL_SECONDS).done:
                    self._check()
                    self._channel.probe()
                done.result()
        except CollectiveError:
            if direction == "recv" and not self._has_stopped_writing(thread):
                raise ElfError("a failed receive cannot be stopped, and may still write to memory") from None
            raise

    def _has_stopped_writing(self, receiver: threading.Thread) -> bool:
        """Gloo's receive ends with that thread, and NCCL's with the abort."""
        if receiver.is_alive():
            receiver.join(_ABORT_SECONDS)
        backend = self._backend
        if backend and backend.abort_spoils_data and not self._aborted.wait(_ABORT_SECONDS):
            return False
        return not receiver.is_alive()

    def _run_transfer(
        self,
        direction: str,
        tensors: Sequence[torch.Tensor],
        peer: int,
        stream: torch.cuda.Stream | None,
        done: Future[None],
    ) -> None:
        try:
            if stream:
                torch.cuda.set_stream(stream)
            backend = self._backend
            assert backend
            _alive_until_its_work_ends = backend.process_group
            # All are posted first, so that the connection never idles between two.
            for work in [backend.start(direction, [tensor], peer, 0) for tensor in tensors]:
                while not backend.poll_transfer(work):
                    pass
            done.set_result(None)
        except Exception as error:
            done.set_exception(RuntimeError(str(error)))


def _diagnose(error: Exception) -> pb.Failure:
    reason = str(error).partition("\n")[0][:500]
    if isinstance(error, PeerLost) and error.unreachable:
        return pb.Failure(cause=pb.Failure.UNREACHABLE, reason=reason, suspect=error.rank)
    if isinstance(error, BuildError):
        return pb.Failure(cause=pb.Failure.PEER if error.is_symptom else pb.Failure.OWN, reason=reason)
    if isinstance(error, ConnectModeError):
        return pb.Failure(cause=pb.Failure.OWN if error.is_own else pb.Failure.PEER, reason=reason)
    if isinstance(error, TimeoutError):
        return pb.Failure(cause=pb.Failure.TIMEOUT, reason=reason)
    return pb.Failure(cause=pb.Failure.OWN if isinstance(error, OSError) else pb.Failure.PEER, reason=reason)
