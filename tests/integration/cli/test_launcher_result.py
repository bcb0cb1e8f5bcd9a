"""`elf run` exits with 0 only if the script's code after the finish has had its chance to save the result."""

import os
import signal

import pytest

from elf_controller import create_controller
from support.launching import OWN
from support.operating import Background, FakeWorker, elf, job_info, until

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
LEADER = "elf: the job finished, but its result may be missing, since the leader failed: worker 0 "
# Worker 0 alone reaches the end, so it leads.
FINISH = """
worker = join().wait_for_rank()
until(lambda: worker.orders.verdict.kind == worker.orders.verdict.FINISH) if RANK else worker.finish()
"""


@pytest.mark.parametrize(
    ("leader", "other", "last_line"),
    [
        (KILL, "pass", LEADER + "was killed by signal 9 (Killed)"),
        ("sys.exit(143)", "pass", LEADER + "exited with 143"),
        ("sys.exit(75)", "pass", LEADER + "exited with 75"),
        ("pass", "sys.exit('no room')", "elf: the job finished, but then worker 1 exited with 1: no room"),
        ("pass", KILL, None),
        ("pass", "sys.exit(143)", None),
    ],
)
def test_exits_after_the_finish(script, leader, other, last_line):
    result = elf("run", "-n", 2, *OWN, script(f"{FINISH}if RANK: {other}\nelse: {leader}"))
    assert result.returncode == (1 if last_line else 0), result.stderr
    assert not last_line or result.stderr.splitlines()[-1] == last_line
    assert result.stderr.count("worker started") == 2


def test_a_real_leader_with_a_name_of_its_own_raises_before_it_saves(script):
    path = script("""
        import atexit, elf, torch
        atexit.register(print, "a last word", file=sys.stderr)
        model = torch.nn.Linear(1, 1)
        with elf.Trainer(model, torch.optim.SGD(model.parameters()), name=" mine ") as trainer:
            for step in trainer.steps(torch.ones(1, 1), batch_size=1, epochs=1):
                for x in step:
                    step.backward(model(x).mean())
        if trainer.is_leader:
            raise OSError("no room")
    """)
    result = elf("run", "-n", 1, *OWN, path)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, LEADER + "exited with 1: OSError: no room")


@pytest.mark.long
def test_the_leader_raises_as_it_saves_in_the_last_step(script):
    path = script("""
        import elf, torch
        model = torch.nn.Linear(1, 1)
        with elf.Trainer(model, torch.optim.SGD(model.parameters())) as trainer:
            for step in trainer.steps(torch.ones(2, 1), batch_size=2, epochs=3):
                for x in step:
                    step.backward(model(x).mean())
                if step.is_last and trainer.is_leader:
                    raise OSError("no room")
    """)
    result = elf("run", "-n", 2, "--max-restarts", 0, *OWN, path)
    assert result.returncode == 1 and "after the last step" in result.stderr.splitlines()[-1]


def test_a_second_trainer_under_the_finished_jobs_name_is_not_skipped(script):
    path = script("""
        import elf, torch
        model = torch.nn.Linear(1, 1)
        for phase in range(2):
            with elf.Trainer(model, torch.optim.SGD(model.parameters())) as trainer:
                for step in trainer.steps(torch.ones(1, 1), batch_size=1, epochs=1):
                    for x in step:
                        step.backward(model(x).mean())
    """)
    result = elf("run", "-n", 1, *OWN, path)
    assert result.returncode == 1 and "give the second Trainer a job=" in result.stderr.splitlines()[-1]


def test_a_worker_that_crashed_in_the_job_does_not_count_though_it_exits_after_the_finish(script):
    path = script("""
        worker = join().wait_for_rank()
        if RANK:
            worker.quit()
            await_file("finished")
            1 / 0
        until(lambda: worker.status.generation > 1)
        worker.finish()
        (HERE / "finished").touch()
    """)
    result = elf("run", "-n", 2, *OWN, path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("saves", "code"), [(False, 143), (True, 0)])
def test_sigterm_while_the_leader_saves(script, saves, code):
    path = script(f"{FINISH}if {saves}: signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\nidle()")
    with Background("run", "-n", 1, *OWN, path) as run:
        run.expect("ready")
        run.process.terminate()
        assert run.wait() == code
        assert (LEADER + "was killed by signal 15" in run.output) != saves


def test_a_leader_that_is_restarted_and_finds_nothing_to_do(script, tmp_path):
    path = script("""
        if (HERE / "led").exists():
            print("restarted")
            await_file("back")
            sys.exit(0)
        join().finish()
        (HERE / "led").touch()
        idle()
    """)
    with (
        create_controller(state=tmp_path / "state", lease=600) as first,
        Background("run", "-n", 1, "--controller", first.address, path) as run,
    ):
        [pid] = run.expect(r"ready (\d+)")
        first.stop()  # so that the launcher cannot know of the finish
        os.kill(int(pid), signal.SIGKILL)
        run.expect("restarted")
        with create_controller(first.address, state=tmp_path / "state"):
            (tmp_path / "back").touch()
            assert run.wait() == 1
        assert LEADER + "was killed by signal 9" in run.output


def test_a_worker_that_was_killed_earlier_may_lead_under_the_same_name(script):
    path = script(f"""
        worker = join().wait_for_rank()
        if not (HERE / "crashed").exists():
            (HERE / "crashed").touch()
            worker.quit()
            {KILL}
        worker.finish()
    """)
    result = elf("run", "-n", 1, *OWN, path)
    assert (result.returncode, result.stderr.count("worker started")) == (0, 2), result.stderr


def test_a_leader_elsewhere_is_not_ours_to_judge(script):
    path = script(f"worker = join(); until(lambda: worker.orders.verdict.kind == worker.orders.verdict.FINISH); {KILL}")
    with (
        create_controller(lease=600) as controller,
        FakeWorker(controller.address, "far", initial_workers=2) as far,
        Background("run", "-n", 1, "--controller", controller.address, path) as run,
    ):
        until(lambda: job_info(controller.address).members == 2)
        far.finish()
        assert run.wait() == 0
