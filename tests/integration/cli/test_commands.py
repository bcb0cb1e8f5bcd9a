"""The `elf` command, other than `elf run`'s work with processes."""

import functools
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest

from elf_controller import create_controller
from elf_proto import elf_pb2 as pb
from support.operating import HOSTILE, Background, FakeWorker, elf, elf_in_process, job_info, until

ANY = "127.0.0.1:0"


@pytest.fixture
def controller(monkeypatch):
    with create_controller(lease=600) as controller:
        monkeypatch.setenv("ELF_CONTROLLER", controller.address)
        yield controller


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setenv("ELF_LOG_LEVEL", "error")
    terminate = signal.getsignal(signal.SIGTERM)
    yield functools.partial(elf_in_process, monkeypatch, capsys)
    signal.signal(signal.SIGTERM, terminate)


def test_the_command_imports_no_torch():
    check = "import sys, elf_controller._cli.app; sys.exit('torch' in sys.modules or 'elf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    ("args", "code", "named"),
    [
        (["statsu"], 2, "statsu"),
        (["status", "--jsno"], 2, "--jsno"),
        (["status", "--controller", "nonsense"], 2, "HOST:PORT"),
        (["status", "--job", "absent"], 1, "no job named 'absent'"),
        (["status", "--job", "a\x1b[2Jb\n."], 2, "cannot be printed"),
        (["status", "--job", "\udcff"], 2, "cannot be printed"),
        (["status", "--controller", "{closed}"], 1, "no controller answers"),
        (["events", "--follow", "--controller", "{closed}"], 1, "no controller answers"),
        (["remove"], 2, "Missing argument"),
        (["remove", "nobody"], 1, "nobody"),
        (["forget"], 2, "name the job"),
        (["run", "absent.py"], 2, "no script 'absent.py'"),
        (["run", "-n", "0", __file__], 2, "-n"),
        (["run", "--job", " ", __file__], 2, "empty"),
        (["run", "--http", ANY, __file__], 2, "--http is for a controller of its own"),
        (["controller", "--listen", "{busy}"], 1, "in use"),
        (["controller", "--listen", ANY, "--http", "{busy}"], 1, "in use"),
        (["controller", "--listen", "0.0.0.0:0"], 2, "--insecure"),
        (["controller", "--listen", ANY, "--lease", "nan"], 2, "lease"),
        (["controller", "--listen", ANY, "--state", "{folder}/no/folder"], 1, "no/folder"),
        (["controller", "--listen", ANY, "--log-format", "xml"], 2, "xml"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(command, controller, tmp_path, args, code, named):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        places = {"busy": controller.address, "closed": f"127.0.0.1:{closed.getsockname()[1]}", "folder": tmp_path}
        result = command(*(arg.format(**places) for arg in args))
    assert result[:2] == (code, "")
    assert result[2].startswith("elf: ") and named in result[2] and result[2][:-1].isprintable()


def test_status(command, controller, monkeypatch):
    assert command("status") == (0, "no jobs\n", "")
    options = {"job": HOSTILE, "initial_workers": 2, "total_steps": 50}
    long_name = HOSTILE * 4
    with (
        FakeWorker(controller.address, "a", **options) as a,
        FakeWorker(controller.address, long_name, **options) as b,
        FakeWorker(controller.address, "c", "other", initial_workers=2),
    ):
        gpu = pb.Gpu(model="H100\x1b[2J", uuid="GPU-1", memory_used_bytes=2**30, memory_total_bytes=2**33)
        a.wait_for_rank().report(7, samples_per_second=640, loss=0.25, step_seconds=0.1, compute_seconds=0.03)
        b.wait_for_rank().report(7, step_seconds=0.1, compute_seconds=0.09, gpu=gpu)
        until(lambda: any(worker.slowest for worker in job_info(controller.address, HOSTILE).workers))
        lines = [" ".join(line.split()) for line in command("status")[1].splitlines()]
        monkeypatch.setenv("ELF_JOB", HOSTILE)
        [job] = json.loads(command("status", "--json")[1])["jobs"]
    assert lines[:4] == [
        f"{HOSTILE} running step 7 of 50, generation 1, 7 shards, 640.0 samples/s, loss 0.25",
        "RANK WORKER HOST STATE STEP COMPUTE GPU",
        "0 a node training 100.0 ms 30.0 ms",
        f"1 {long_name} node training 100.0 ms 90.0 ms (slowest) H100\\x1b[2J, 1.0/8.0 GiB, GPU-1",
    ]
    assert lines[5].startswith("other waiting") and lines[-1] == "- c node joining"
    assert (job["name"], job["step"], job["members"], job["checkpoint_age_seconds"]) == (HOSTILE, 7, 2, None)
    assert [worker["rank"] for worker in job["workers"]] == [0, 1]


def test_remove_events_and_forget(command, controller):
    with FakeWorker(controller.address, HOSTILE) as worker:
        worker.wait_for_rank()
        assert command("forget", "default")[0] == 1
        assert command("remove", f"{HOSTILE} ")[0] == 0
        until(lambda: worker.orders.leave)
        worker.quit(pb.Failure.NO_STATE, "two\nlines \x1b]0;title\a")
    events = [json.loads(line) for line in command("events", "--json")[1].splitlines()]
    assert [event["kind"] for event in events] == ["start", "join", "failure", "stop"]
    lines = command("events")[1].splitlines()
    assert len(lines) == 4 and lines[2].endswith(f"{HOSTILE}: two\\nlines \\x1b]0;title\\x07")
    assert command("forget", "default") == (0, "forgot default\n", "")
    assert command("status", "--json")[1] == '{"jobs": []}\n'


def test_watch_and_follow_wait_for_the_job_and_outlast_a_restart(controller):
    with (
        Background("events", "--follow", "--json", "--job", "late") as follow,
        Background("status", "--watch", "--job", "late") as watch,
    ):
        follow.expect("still trying")
        watch.expect("no jobs")
        with FakeWorker(controller.address, "before", "late") as worker:
            worker.finish()
        follow.expect('"kind": "finish"')
        controller.stop()
        with create_controller(controller.address, lease=600), FakeWorker(controller.address, "after", "late"):
            watch.expect("after")
            follow.expect('"worker": "after"')
        assert [event["kind"] for event in follow.json_lines()] == ["start", "join", "finish", "start", "join"]


def test_a_cost_reaches_those_who_follow_and_no_event_is_counted_twice(controller):
    with (
        FakeWorker(controller.address, "a", initial_workers=2) as a,
        FakeWorker(controller.address, "b") as b,
        Background("events", "--follow") as text,
        Background("events", "--follow", "--json") as data,
    ):
        a.wait_for_rank().report(1, step_age_seconds=0, pauses=[pb.Pause(generation=1, age_seconds=30)])
        b.wait_for_rank().close()
        text.expect("recovery")
        data.expect('"recovery"')
        pause = pb.Pause(from_generation=1, generation=2, step=1, lost_seconds=10, steps_redone=1)
        a.report(2, step_age_seconds=0, pauses=[pause], step_seconds=1, data_seconds=0.1, wait_seconds=0.25)
        text.expect(r"failure +b: training has gone on \(cost 10.00 s, 1 step redone\)")
        status = elf("status").stdout
        assert re.search(r"goodput [67]\d.\d%, lost 10.00 s, 1 step redone", status)
        assert re.search(r"1.00 s +100.0 ms +650.0 ms +250.0 ms", status)
        a.finish()
        data.expect('"finish"')
    assert [event["kind"] for event in data.json_lines()] == ["start", "join", "join", "failure", "recovery", "finish"]


def test_a_job_that_waits_or_stalls_says_so(controller):
    with FakeWorker(controller.address, "a", initial_workers=2) as a:
        assert "its first step waits for 2 workers, and has 1" in elf("status").stdout
        with FakeWorker(controller.address, "b"):
            pause = pb.Pause(generation=1, age_seconds=3601)
            a.wait_for_rank().report(1, step_age_seconds=3600, pauses=[pause], loss=float("nan"))
            until(lambda: job_info(controller.address).stalled)
            assert "no step for 60 min" in elf("status").stdout
            [job] = json.loads(elf("status", "--json").stdout)["jobs"]
            assert (job["loss"], job["loss_is_not_finite"]) == (None, True)


def test_a_job_that_hangs_in_its_first_step_is_stalled(controller, monkeypatch):
    monkeypatch.setattr("elf_controller._server.views._LEAST_STALL_SECONDS", 0.2)
    with FakeWorker(controller.address, "a") as worker:
        worker.wait_for_rank()
        until(lambda: job_info(controller.address).stalled)
        assert job_info(controller.address).step_age_seconds > 0.2


def test_the_controller_stops_for_a_signal_that_lands_on_another_thread():
    with Background("controller", "--listen", ANY) as server:
        server.address()
        pid = server.process.pid
        other = max(int(task) for task in os.listdir(f"/proc/{pid}/task"))
        assert other != pid
        os.kill(other, signal.SIGTERM)  # Linux offers it to that thread first
        assert server.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_controller_logs_its_address_and_stops_cleanly(tmp_path, number):
    with Background("controller", "--listen", ANY, "--state", tmp_path / "state", "--log-format", "json") as server:
        [address] = server.expect('"address": "(.+?)"')
        with FakeWorker(address, "w") as worker:
            worker.wait_for_rank()
            server.process.send_signal(number)
            assert server.wait() == 0
    assert [json.loads(line)["event"] for line in server.lines] == ["listening", "start", "join", "stopped"]
    with create_controller(state=tmp_path / "state", lease=600) as again:
        assert job_info(again.address).state == "running"


def test_stopping_with_streams_open_prints_nothing(monkeypatch, capfd, caplog):
    monkeypatch.setenv("ELF_LOG_LEVEL", "error")
    for _ in range(15):
        with (
            create_controller() as controller,
            FakeWorker(controller.address, "a"),
            FakeWorker(controller.address, "b"),
        ):
            controller.stop()
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_a_controller_that_cannot_store_a_decision_exits_with_the_reason(tmp_path):
    with (
        Background("controller", "--listen", ANY, "--state", tmp_path / "state") as server,
        FakeWorker(server.address(), "w") as worker,
    ):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, 1))  # as good as a full disk
        worker.wait_for_rank().report(step=1)
        assert server.wait() == 1
    assert server.lines[-1].startswith("elf: cannot write the state file") and "Traceback" not in server.output
