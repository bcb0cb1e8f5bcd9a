"""The state file under a running controller: restarts, a second controller, and a full disk."""

import resource
import signal
from contextlib import closing

import pytest

from elf_controller import create_controller
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from support.operating import Background, FakeWorker, elf, fetch, job_info, until
from support.state_file import stored_file
from support.wire import SECONDS, Wire, hello, refusal


@pytest.fixture
def state(tmp_path):
    return stored_file(tmp_path, version=1)


def test_a_file_of_format_1_opens_and_its_job_goes_on(state):
    with create_controller(state=state, lease=SECONDS) as controller, Wire(controller.address) as wire:
        (job,) = wire.jobs()
        assert (job.name, job.state, job.step, job.shard, job.total_steps) == ("job", "running", 2, 4, 10)
        assert [(event.kind, event.worker) for event in wire.events()] == [("start", ""), ("join", "A"), ("join", "B")]
        orders = wire.attend(hello("B"), pb.Status(phase=pb.Status.RUNNING, generation=1)).orders()
        assert (orders.go, orders.leave) == (pb.Seat(generation=2, rank=1, size=3, holders=2), "removed by an operator")
        assert "seed" in wire.attend(hello("K")).orders().dismissal.reason


def test_a_file_of_format_2_opens_with_its_figures(tmp_path):
    with create_controller(state=stored_file(tmp_path, version=2), http="127.0.0.1:0") as controller:
        job, metrics = job_info(controller.address), fetch(f"http://{controller.http_address}/metrics")[1]
        events = elf("events", "--controller", controller.address).stdout
    assert (job.state, job.step, job.loss, job.lost_seconds, job.steps_redone) == ("finished", 2, 0.5, 10, 1)
    assert job.goodput == pytest.approx(30.020226 / 40.020226)
    assert 'elf_lost_seconds_total{job_name="default",kind="failure"} 10.0' in metrics
    assert "b: its connection was lost (cost 10.00 s, 1 step redone)" in events


def test_a_controller_that_is_killed_restarts_where_it_was(tmp_path):
    state = tmp_path / "state"
    held = pb.Status(phase=pb.Status.HELD, generation=1, holder=True, ballots=5, step=5, shard=5)
    with Background("controller", "--listen", "127.0.0.1:0", "--state", state) as first, Wire(first.address()) as wire:
        line, _ = wire.start()
        line.send(pb.Report(status=held))
        verdict, events = line.orders().verdict, wire.events()
        first.process.kill()
        first.wait()
    with create_controller(state=state, lease=SECONDS) as second, Wire(second.address) as wire:
        assert wire.attend(hello("A"), held).orders().verdict == verdict
        assert (verdict.ballots, wire.jobs()[0].step, wire.events()) == (5, 5, events)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_jobs_figures_outlive_the_controller(tmp_path, is_killed):
    options = {"state": tmp_path / "state", "lease": SECONDS, "http": "127.0.0.1:0"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    with Background("controller", "--listen", "127.0.0.1:0", *flags) as first:
        address = first.address()
        with FakeWorker(address, "a", initial_workers=2) as a, FakeWorker(address, "b") as b:
            a.wait_for_rank().report(1, loss=0.5, step_age_seconds=0, pauses=[pb.Pause(generation=1, age_seconds=40)])
            b.wait_for_rank().close()
            until(lambda: a.status.generation == 2)
            pause = pb.Pause(from_generation=1, generation=2, step=1, lost_seconds=10, steps_redone=1)
            a.report(2, step_age_seconds=0, pauses=[pause])
            first.expect(r"training goes on .* lost_seconds=10.0 steps_redone=1")
            before = job_info(address)
            first.process.send_signal(signal.SIGKILL if is_killed else signal.SIGTERM)
            first.wait()
    with create_controller(**options) as second:
        after, metrics = job_info(second.address), fetch(f"http://{second.http_address}/metrics")[1]
        events = elf("events", "--controller", second.address).stdout
    assert (after.goodput, after.lost_seconds, after.steps_redone, after.loss) == (before.goodput, 10, 1, 0.5)
    assert 'elf_lost_seconds_total{job_name="default",kind="failure"} 10.0' in metrics
    assert 'elf_failures_total{job_name="default",reason="disconnected"} 1.0' in metrics
    assert "b: its connection was lost (cost 10.00 s, 1 step redone)" in events


def test_stopping_the_controller_is_no_failure_of_its_workers(tmp_path):
    with create_controller(state=tmp_path / "state", lease=SECONDS) as first, Wire(first.address) as wire:
        wire.start()
        first.stop()
    with closing(Storage(tmp_path / "state")) as storage:
        assert [(record.members, record.fence) for record in storage.records()] == [({"A": "A"}, "")]


def test_a_second_controller_on_the_same_file_is_turned_away(state):
    with create_controller(state=state, lease=SECONDS) as first, Wire(first.address) as wire:
        with pytest.raises(ControllerError, match="another controller is using it"):
            create_controller(state=state)
        with Background("controller", "--listen", "127.0.0.1:0", "--state", state) as second:
            assert second.wait() != 0
            assert "another controller is using it" in second.output
        wire.start("another")
    with closing(Storage(state)) as storage:
        assert {record.name for record in storage.records()} == {"job", "another"}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_stops_the_controller_before_it_announces_what_it_cannot_store(state):
    arguments = "controller", "--listen", "127.0.0.1:0", "--state", state, "--lease", SECONDS
    with Background(*arguments) as controller, Wire(controller.address()) as wire:
        wire.start("before")
        resource.prlimit(controller.process.pid, resource.RLIMIT_FSIZE, (1, 1))
        assert refusal(wire.start, "after")[0] in ("UNAVAILABLE", "CANCELLED")
        assert controller.wait() != 0
        assert f"cannot write the state file {state}" in controller.output
        assert "Traceback" not in controller.output
    with closing(Storage(state)) as storage:
        assert {record.name for record in storage.records()} == {"job", "before"}
