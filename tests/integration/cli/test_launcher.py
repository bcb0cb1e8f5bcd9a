"""`elf run`, with small scripts that speak the protocol and need no torch."""

import json
import os
import shlex
import signal
import socket
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from unittest import mock

import pytest

from elf_controller import create_controller
from elf_controller._cli.launcher import launch
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from support.launching import OWN
from support.operating import Background, FakeWorker, elf, is_alive, job_info, until

SHOW_ENVIRONMENT = "print(json.dumps(dict(os.environ, args=sys.argv[1:])))\n"


def environments(result):
    return [json.loads(line[4:]) for line in sorted(result.stdout.splitlines())]


def test_workers_get_their_settings_and_arguments_and_the_job_finishes(script):
    args = ["-n", "5", "--help", "--", "", "two words", "--job=x", "$HOME"]
    path = script(SHOW_ENVIRONMENT + "join().finish()")
    result = elf("run", "-n", 2, "--job", "my job", *OWN, path, *args, ELF_NAME="pod", OMP_NUM_THREADS="7")
    assert result.returncode == 0, result.stderr
    for index, env in enumerate(seen := environments(result)):
        assert (env["LOCAL_RANK"], env["ELF_NAME"], env["args"]) == (str(index), f"pod-{index}", args)
        assert (env["ELF_JOB"], env["ELF_INITIAL_WORKERS"], env["OMP_NUM_THREADS"]) == ("my job", "2", "7")
    assert len(seen) == 2
    hint = result.stderr.partition("to add a worker on this host: ")[2].splitlines()[0]
    address = seen[0]["ELF_CONTROLLER"]
    assert shlex.split(hint) == [
        "elf",
        "run",
        "-n",
        "1",
        "--controller",
        address,
        "--job",
        "my job",
        str(path),
        *args,
    ]


def test_output_keeps_its_stream_and_bytes_and_comes_in_whole_labelled_lines(script):
    path = script("""
        for number in range(2000):
            sys.stdout.write(f"{number} of ")
            sys.stdout.write(f"worker {RANK} é\\n")
        sys.stderr.write("no line end")
    """)
    result = elf("run", "-n", 2, *OWN, path)
    for rank in range(2):
        ours = [line for line in result.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        assert ours == [f"[{rank}] {number} of worker {rank} é" for number in range(2000)]
        assert f"[{rank}] no line end\n" in result.stderr
    assert result.returncode == 1
    assert result.stderr.endswith("elf: the workers have ended, but there is no job named 'default'\n")


def test_with_json_logs_every_line_is_json(script):
    path = script("""print("plain"); print('{"loss": 2}'); print("[1]"); join().finish()""")
    result = elf("run", "--log-format", "json", "-n", 1, *OWN, path)
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"local_rank": 0, "event": "plain"},
        {"local_rank": 0, "loss": 2},
        {"local_rank": 0, "event": "[1]"},
    ]
    assert [json.loads(line)["event"] for line in result.stderr.splitlines()][-1] == "the job finished"


def test_a_crashed_worker_is_restarted_and_waits_for_no_one(script):
    path = script("""
        if RANK == 1:
            sys.exit(75)
        if not (HERE / "crashed").exists():
            (HERE / "crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        join().finish()
    """)
    result = elf("run", "-n", 2, *OWN, path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("worker started") == 3


def test_restarts_run_out_and_what_a_crash_leaves_behind_is_killed(script):
    path = script("""
        import subprocess
        print(subprocess.Popen(["sleep", "100"]).pid)
        sys.exit(3)
    """)
    result = elf("run", "-n", 1, "--max-restarts", 2, *OWN, path)
    leftovers = [int(line[4:]) for line in result.stdout.splitlines()]
    assert (result.returncode, len(leftovers)) == (1, 3)
    until(lambda: not any(map(is_alive, leftovers)))


@pytest.mark.parametrize(("code", "ours"), [(0, 75), (75, 75), (143, 143)])
def test_a_worker_that_left_is_not_restarted(script, code, ours):
    result = elf("run", "-n", 1, *OWN, script(f"join().wait_for_rank().quit(); sys.exit({code})"))
    assert (result.returncode, result.stderr.count("worker started")) == (ours, 1)


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--job-failed-code", 3], 3)])
def test_nothing_is_restarted_once_the_job_has_failed(script, flags, code):
    path = script("""
        from elf_proto.elf_pb2 import Failure
        join().wait_for_rank().quit(Failure.NO_STATE, "nothing to resume from")
        sys.exit(1)
    """)
    result = elf("run", "-n", 1, *OWN, *flags, path)
    assert (result.returncode, result.stderr.count("worker started")) == (code, 1)
    assert "elf: the job failed: nothing to resume from" in result.stderr


def test_a_hang_has_stopped_a_job_for_good_only_once_the_next_worker_is_turned_away(script):
    path = script("""
        assert "CRASH" not in os.environ
        worker = join()
        if not worker.orders.HasField("dismissal"):
            worker.wait_for_rank().status.stuck = "train.py:1"
            worker.report()
        until(lambda: worker.orders.HasField("dismissal"))
        sys.exit(1)
    """)
    with create_controller(lease=600) as controller:
        flags = ["-n", 1, "--controller", controller.address, "--job-failed-code", 3]
        assert [elf("run", *flags, path, **env).returncode for env in ({}, {"CRASH": "1"}, {})] == [1, 1, 3]


@contextmanager
def newcomer_to_a_job_without_state(script, wait, *, holder_says_goodbye=False):
    path = script("""
        worker = join()
        until(lambda: worker.orders.HasField("dismissal"))
        sys.exit(1)
    """)
    with create_controller(lease=2) as controller:
        with FakeWorker(controller.address, "holder") as holder:
            holder.wait_for_rank().report(step=5)
            until(lambda: job_info(controller.address).step == 5)
            if holder_says_goodbye:
                holder.quit()
        until(lambda: job_info(controller.address).state == "interrupted")
        flags = ["--controller", controller.address, "--job-failed-code", 3, "--controller-wait", wait]
        with Background("run", "-n", 1, *flags, path) as run:
            yield controller.address, run


@pytest.mark.parametrize(("goodbye", "wait"), [(True, 600), (False, 0.1)])
def test_a_job_has_stopped_for_good_once_nobody_can_bring_its_state_back(script, goodbye, wait):
    with newcomer_to_a_job_without_state(script, wait, holder_says_goodbye=goodbye) as (_, run):
        assert run.wait() == 3


@pytest.mark.parametrize(("then", "code"), [("return", 75), ("forget", 75), ("signal", 143)])
def test_a_lost_worker_gets_time_to_bring_the_state_back(script, then, code):
    with newcomer_to_a_job_without_state(script, 600) as (address, run), ExitStack() as stack:
        run.expect("for a lost worker to come back")
        if then == "return":
            with mock.patch.object(pb, "Hello", partial(pb.Hello, can_resume=True, held_step=9)):
                holder = stack.enter_context(FakeWorker(address, "holder"))
            holder.wait_for_rank().report(step=10)
            holder.finish()
        elif then == "forget":
            assert elf("forget", "default", "--controller", address).returncode == 0
        else:
            run.process.terminate()
        assert run.wait() == code


def test_an_earlier_finish_does_not_hide_a_broken_script(script):
    with create_controller() as controller, FakeWorker(controller.address, "earlier") as earlier:
        earlier.finish()
        result = elf("run", "-n", 1, script("1 / 0"), ELF_CONTROLLER=controller.address)
    assert (result.returncode, result.stderr.count("ZeroDivisionError")) == (1, 1)


@pytest.mark.parametrize("option", [(), ("--initial-workers", 2)])
def test_the_others_do_not_wait_for_a_first_worker_that_will_never_come(script, option):
    result = elf("run", "-n", 2, *option, "--max-restarts", 0, *OWN, script("RANK and 1 / 0; worker = join(); idle()"))
    assert result.returncode == 1
    assert "the job waits for 2 workers, but only 1 came; worker 1 exited with 1: ZeroDivisionError" in result.stderr


def test_the_others_do_not_wait_for_a_first_worker_that_is_refused(script):
    path = script("""
        import elf
        with elf.Worker(shards_per_batch=RANK + 1) as worker:
            worker.commit_and_join()
            worker.begin_batch()
    """)
    result = elf("run", "-n", 2, "--initial-workers", 2, "--max-restarts", 0, *OWN, path)
    assert result.returncode == 1
    assert "refused this worker: shards_per_batch" in result.stderr.splitlines()[-1]


def test_a_first_worker_that_is_not_needed_is_not_missed(script):
    path = script("RANK and 1 / 0; await_file('go'); join().finish()")
    with Background("run", "-n", 2, "--initial-workers", 1, "--max-restarts", 0, *OWN, path) as run:
        run.expect("no restarts left")
        (path.parent / "go").touch()
        assert run.wait() == 0


def test_workers_from_elsewhere_may_stand_in_for_a_first_worker(script):
    path = script("RANK and 1 / 0; join().finish()")
    with Background("run", "-n", 2, "--initial-workers", 3, "--max-restarts", 0, *OWN, path) as run:
        run.expect("waiting 30 s for the job to start on other workers, since worker 1 exited with 1: ZeroDiv")
        with FakeWorker(run.address(), "a", initial_workers=3), FakeWorker(run.address(), "b", initial_workers=3):
            assert run.wait() == 0


@pytest.mark.parametrize("count", [1, 2])
def test_the_wait_for_a_stand_in_ends(script, count):
    path = script("RANK or await_file('go') or 1 / 0; worker = join(); idle()")
    impatient = "from elf_controller._cli import launcher, main; launcher.launch._STAND_IN_SECONDS = 0; main()"
    options = ["-n", count, "--initial-workers", 4, "--max-restarts", 0, *OWN]
    with Background("run", *options, path, program=[sys.executable, "-c", impatient]) as run:
        with FakeWorker(run.address(), "elsewhere", initial_workers=4):
            (path.parent / "go").touch()
            assert run.wait() == 1
        assert "elf: the job waits for 4 workers" in run.output


@pytest.mark.parametrize(("sent", "received", "code"), [(2, 2, 130), (15, 15, 143), (signal.SIGHUP, 15, 143)])
def test_a_signal_to_the_foreground_group_reaches_each_worker_once(script, sent, received, code):
    path = script("""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
        idle()
    """)
    with Background("run", "-n", 2, *OWN, path, preexec_fn=lambda: signal.signal(1, signal.SIG_DFL)) as run:
        pids = run.expect(r"ready (\d+)", 2)
        assert run.process.pid not in {os.getpgid(int(pid)) for pid in pids}
        os.killpg(run.process.pid, sent)  # as a terminal does
        run.expect("got", 2)
        run.process.send_signal(signal.SIGUSR1)
        assert run.wait() == code
        assert run.expect(r"got (\d+)") == [str(received)] * 2
        assert run.output.count("worker started") == 2


def test_a_worker_that_will_not_leave_is_killed(script):
    with Background("run", "-n", 1, "--grace", 0, *OWN, script("signal.signal(15, signal.SIG_IGN); idle()")) as run:
        [pid] = run.expect(r"ready (\d+)")
        run.process.terminate()
        assert run.wait() == 143
        assert not is_alive(pid)


def test_workers_do_not_outlive_a_killed_launcher(script, tmp_path):
    path = script("""
        def leave(*_):
            os.write(1, b"printing still works\\n")
            (HERE / "left").touch()
            sys.exit(143)
        signal.signal(signal.SIGTERM, leave if RANK else signal.SIG_IGN)
        idle()
    """)
    with Background("run", "-n", 2, "--grace", 3, *OWN, path) as run:
        pids = run.expect(r"ready (\d+)", 2)
        os.killpg(run.process.pid, signal.SIGKILL)
        until(lambda: not any(map(is_alive, pids)))
    assert (tmp_path / "left").exists()


def test_its_controller_goes_on_for_workers_that_were_added(script):
    path = script("worker = join().wait_for_rank(); worker.quit(); sys.exit(75)")
    with Background("run", "-n", 1, "--initial-workers", 2, *OWN, path) as run:
        with FakeWorker(run.address(), "added", initial_workers=2) as added:
            run.expect("the controller goes on")
            assert [worker.name for worker in job_info(run.address()).workers] == ["added"]
            added.finish()
        assert run.wait() == 0


def test_its_controller_takes_the_default_address_or_else_a_free_one(monkeypatch):
    with create_controller() as first:
        monkeypatch.setattr(launch, "DEFAULT_CONTROLLER", first.address)
        with closing(launch.start_own_controller(None)) as second:
            assert second.address != first.address
    with closing(launch.start_own_controller(None)) as third:
        assert third.address == first.address


def test_no_worker_starts_without_the_named_controller(script):
    config = launch.LaunchConfig([str(script(""))], [], "default", 1, None, 0, 0, controller_wait=0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ControllerError, match="no controller answers"):
            launch.launch(config, f"127.0.0.1:{closed.getsockname()[1]}")
