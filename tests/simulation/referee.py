"""Checks the four promises of docs/design.md. It sees everything, and decides nothing.

1. The same training: all who vote on a batch start it from one state and one place in the data (checked as they
   vote), a batch commits only if all voted, and those who finish hold one state, under one leader.
2. Nothing committed is lost: a verdict keeps whatever a member has told the controller, no holder of the newest
   state is sent away for want of one, and a job that has trained never starts afresh.
3. Joining and leaving stop no one: no holder waits for a build at a switch, and churn alone causes no recovery,
   unless a phase ends between a go and its switch.
4. The controller is not in the step: a job trains to its end while the controller is down.

Of replicas: every generation has whole ones, in order, and no process outlives its siblings for long.
"""

import traceback

import elf
from elf._protocol.member import Outcome
from elf_controller._core.record import JobRecord, Stage
from elf_proto import elf_pb2 as pb
from simulation.faults import DAMAGE
from simulation.programs import Mishap, require_plain
from simulation.world import require

OUTAGE = 30
_SLOW = ("freeze", "partition", "blackout", "stall")  # faults that can outlast a timeout


class Referee:
    def __init__(self, run):
        self._run = run
        self._firm = self._stored_firm = None  # the newest state that a member has told the controller of
        self._stored_trained = False
        self._stored_numbers = (0,)
        self._verdict = self._recoveries = 0
        self._members = {}
        self._floors = {}  # for each verdict, what was firm when it was given
        self._agreed = {}  # for each verdict, the state of the first to obey it
        self._leaders = {}
        self._ranks = {}  # who has each rank of each generation
        self._built_upon = set()  # states that a later ballot was committed on
        self._outage_began = False
        # A member that alone breaks out of its loop does not switch with the others.
        self._missed_phase = any(ending == "leader breaks" for _, ending in run.phases)
        self._disbanded = False  # those who go then do not wait for each other

    # The controller

    def controller_started(self, record, *, fresh):
        if fresh:
            self._stored_firm, self._stored_trained = None, False
        self._firm, self._verdict = self._stored_firm, record.verdict.number

    def told(self, record, worker, status, state):
        counts = worker in record.members and status.generation >= record.verdict.number and status.holder
        if not (counts and status.ballots and record.stage is Stage.RUNNING):
            return
        if self._firm is None or state.depth > self._firm.depth:
            require(self._firm is None or state.extends(self._firm), "a committed batch was redone differently")
            self._firm = state

    def decided(self, record):
        if record.verdict.number != self._verdict:
            if record.verdict_kind in ("START", "RESUME"):
                self._firm = None
            self._floors[record.incarnation, record.verdict.number] = self._firm
            require(record.verdict_kind != "START" or not self._stored_trained, "a trained job starts afresh")
            self._verdict = record.verdict.number
        if self._firm and record.stage is Stage.RUNNING:
            require((record.step, record.shard) == self._firm.position, "the ledger is wrong")

    def stored(self, record, events):
        self._stored_firm = self._firm
        self._stored_trained |= bool(self._firm and self._firm.position.step)
        faults = self._run.faults
        for event in events:
            self._recoveries += event.kind == "recovery"
            if event.cause in ("stalled", "breaks_group"):
                self._members = {worker: name for worker, name in self._members.items() if name != event.worker}
            if event.cause == "breaks_group" and not self._befell(*set(DAMAGE) - {"bad_build"}):
                healthy = [process.name for process in self._run.processes if not process.bad_build_until]
                require(event.worker not in healthy, f"{event.worker} is put out for another's failed build")
            if event.kind == "interruption" and "came back" not in event.reason:
                self._check_no_holder_lives()
            if faults.weather != "storm" and not (self._disbanded or self._missed_phase):
                require(event.kind not in ("recovery", "failure"), f"a {event.kind} in a run with no fault")
        self._members = dict(record.members)
        self._stored_numbers = (0, record.verdict.number, record.go and record.go.number)

    def sent(self, orders):
        for seat in (orders.verdict.seat, orders.go):
            require(seat.generation in self._stored_numbers, "a generation is announced before it is stored")

    def _check_no_holder_lives(self):
        for process in self._run.processes:
            is_whole = all(map(self._is_live_holder, process.replica.processes))
            require(not is_whole, f"the job is given up although {process.name} has its state")

    def _is_live_holder(self, process):
        member, state = process.member, process.state
        in_touch = process.alive and self._run.world.now > process.troubled_until + 3 and member and not member.outcome
        has_newest = self._firm and state and state.extends(self._firm)
        return in_touch and has_newest and member.holder and process.identity in self._members

    # Workers

    def committed(self, process, ballot):
        require(ballot.complete, "a batch is committed that not every member voted for")
        self._built_upon.add(ballot.outcome.parent)
        everyone_trains = all(peer.member and peer.member.settled for peer in self._run.processes)
        if self._run.faults.weather == "outage" and everyone_trains and not self._outage_began:
            self._outage_began = True
            self._run.world.after(0, self._run.faults.restart, None, OUTAGE)
            self._run.world.after(OUTAGE - 1, self._check_trained_alone)

    def _check_trained_alone(self):
        for process in self._run.processes:
            require(process.state.position.step == process.total_steps, "training stopped without the controller")

    def assigned(self, member, assignment):
        owner = self._ranks.setdefault((member.incarnation, assignment.generation, assignment.rank), member)
        size = self._ranks.setdefault((member.incarnation, assignment.generation), assignment.size)
        require(owner is member and size == assignment.size, "a generation's number is used twice")
        process = member._process
        place, shard = divmod(assignment.rank, process.replica.size)
        replica = self._ranks.setdefault((member.incarnation, assignment.generation, "replica", place), process.replica)
        is_whole = not (size % replica.size or assignment.holders % replica.size)
        require(is_whole and replica is process.replica and shard == process.shard, "a generation splits a replica")

    def outlived_its_replica(self, process):
        """Before it has joined, and once its part in the job is over, that is the launcher's business."""
        is_in_job = process.member and process.member.outcome not in (Outcome.FINISHED, Outcome.RELEASED)
        require(not is_in_job or process.frozen_until > self._run.world.now - 20, f"{process.name} never exits")

    def obeyed_verdict(self, process):
        verdict = process.member.verdict
        key = (process.member.incarnation, verdict.seat.generation)
        if verdict.kind in (pb.Verdict.START, pb.Verdict.RESUME) or process.member.bootstrap:
            return
        require(process.member.holder, "a verdict keeps a member that lacks the state")
        require(self._agreed.setdefault(key, process.state) is process.state, "holders go on from two states")
        floor = self._floors[key]
        require(floor is None or process.state.extends(floor), "a verdict drops a batch that was committed")
        if process.member.finished:
            self._finished(process)

    def switched(self, process):
        generation = process.member.assignment.generation
        require(generation in process.member.built, "a member has to wait for the next group to be built")

    def timed_out(self, process):
        require(self._befell(*_SLOW), f"{process.name} waits for a peer that will never come")

    def quitting(self, process):
        self._disbanded |= process.member.disband

    def _gave_up_leaving(self, process):
        delayed = (
            self._befell(*_SLOW, "flaky", "unreachable", "bad_build") or self._recoveries > 1
        )  # each starts a leave anew
        require(process.member.disband or delayed, "a leaver is never released")

    def dismissed(self, process):
        member = process.member
        if member.outcome is Outcome.RELEASED and member.holder:
            require(process.state in self._built_upon, "a leaver is released before the others have gone on")
            require(not member.undecided, "a leaver never learns the outcome of its last batch")
        if member.dismissal.kind == pb.Dismissal.REFUSED:
            excused = self._befell("unreachable", "bad_build", "raise_total", *_SLOW)
            require(excused, f"refused: {member.dismissal.reason}")

    def _finished(self, process):
        verdict = process.member.verdict
        at_the_end = process.state.position.step >= process.total_steps
        require(at_the_end or self._befell("end_early"), "the job finishes too soon")
        leaders = self._leaders.setdefault((process.member.incarnation, verdict.seat.generation), [])
        leaders.append(verdict.leader)
        require(sum(leaders) <= 1, "two leaders")
        require(sum(leaders) or len(leaders) < verdict.seat.size, "no leader")

    # What users see

    def logged(self, process, event, fields):
        self._missed_phase |= event == "joining again" and "phase" in fields["reason"]
        require("drifted" not in event, "some member's weights had to be repaired")
        if event == "leaving without a hand-over":
            self._gave_up_leaving(process)

    def saved(self, checkpoint):
        phases = checkpoint["state"]["notes"]["phases"]
        require(len(phases) == checkpoint["step"], "a checkpoint is from within a step")
        require_plain(checkpoint["model"]["weight"], phases, checkpoint["phase"], "a checkpoint's weights")

    def ended_quietly(self, process, weight, phases, phase, is_leader):
        """The code after a Trainer's `with` block takes the weights for final."""
        step = process.state.position.step if process.state else 0
        require(process.member.finished or step >= process.total_steps, "the loop ends before the job has")
        require(len(phases) == step, "the final weights are those of another step")
        require_plain(weight, phases, phase, "the final weights")
        # With the controller's file lost, a second run may begin before the first has saved. Only one gets the folder.
        if is_leader and self._run.checkpoints and not self._befell("lose_file"):
            require(any(file.step >= step for file in self._run.files), "the job ends with no final checkpoint")

    def raised(self, process, error):
        is_stormy, siblings = self._run.faults.weather == "storm", process.replica.processes
        is_broken = len(siblings) > 1 and (is_stormy or not all(each.alive for each in siblings))
        excuses = {
            SystemExit: True,
            KeyboardInterrupt: self._befell("interrupt"),
            Mishap: True,
            # `dismissed` has judged the controller's refusals.
            elf.Refused: "differs from the other members" not in str(error) or self._befell("raise_total"),
            elf.JobFailed: True,  # `is_over` will judge it
            elf.Evicted: self._befell("end_early") or is_broken or (self._run.phases and is_stormy),
            RuntimeError: is_broken and "closed by peer" in str(error),
            elf.UsageError: self._befell("end_early") and "`break` on all" in str(error),
            elf.CheckpointError: self._befell("lose_file") and "one job a folder" in str(error),  # see `ended_quietly`
            elf.ElfError: process.gpu_failed,
        }
        require(excuses.get(type(error)), "".join(traceback.format_exception(error)))

    # The end

    def is_over(self):
        """Call when no process is left."""
        if self._run.controller.stored is None:
            return False
        record = JobRecord.from_json(self._run.controller.stored)
        if record.stage is Stage.FAILED:
            excuses = {
                "crashes without": self._befell("crash", "crash_all", "exception", *_SLOW),
                "in its own code": self._befell("stall"),
                "kept failing": self._befell("flaky") or (self._run.replica_size > 1 and self._befell("unreachable")),
                "there is no checkpoint": True,  # rank 0 looked, and found none
                "none has a checkpoint": not self._run.checkpoints,
            }
            require(any(ok and why in record.reason for why, ok in excuses.items()), f"failed: {record.reason}")
        return record.stage in (Stage.FINISHED, Stage.FAILED)

    def _befell(self, *kinds):
        return any(self._run.faults.done[kind] for kind in kinds)
