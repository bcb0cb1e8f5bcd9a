"""The batch script, with stand-ins for Slurm's commands."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import endless
import pytest

import elf
from support.harness import wait_until
from support.operating import HOSTILE, SECONDS, is_alive, job_info

SCRIPT = Path(__file__).parents[2] / "deploy/slurm/elf.sbatch"

STAND_INS = {
    # As at a site whose default is to end a step when one of its tasks fails.
    "srun": """
        trap : TERM
        while [[ $1 == --* ]]; do [[ $1 != --kill-on-bad-exit=0 ]] || lenient=1; shift; done
        for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do "$@" & tasks+=($!); done
        echo "${tasks[@]}" > tasks
        for task in "${tasks[@]}"; do
            wait "$task" || { code=$?; [[ $lenient ]] || kill -KILL "${tasks[@]}"; }
        done
        exit "${code:-0}"
    """,
    "scancel": '[[ $* == "--signal=TERM 77" ]] && kill -TERM $(cat tasks)',
    "scontrol": 'echo "$@" >> scontrol-calls',
    "hostname": "echo localhost",
}


class Allocation:
    def __init__(self, folder, *args, **env):
        self._folder, self._log = folder, folder / "slurm-77.out"
        (folder / "bin").mkdir(exist_ok=True)
        for name, body in STAND_INS.items():
            (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
            (folder / "bin" / name).chmod(0o755)
        (folder / "tasks").write_text("")
        path = f"{folder / 'bin'}:{Path(sys.executable).parent}:{os.defpath}"
        env = {"PATH": path, "SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "1", "CUDA_VISIBLE_DEVICES": ""} | env
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [SCRIPT, *args], cwd=folder, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def requeued(self):
        calls = self._folder / "scontrol-calls"
        return calls.exists() and calls.read_text() == "requeue 77\n"

    def expect(self, pattern):
        return wait_until(lambda: re.search(pattern, self.output), pattern)

    def tasks(self):
        return wait_until(lambda: [int(pid) for pid in (self._folder / "tasks").read_text().split()])

    def warn_of_the_time_limit(self):
        self.tasks()
        [name] = re.findall(r"^#SBATCH --signal=B:(\w+)@", SCRIPT.read_text(), re.M)
        self.process.send_signal(signal.Signals[f"SIG{name}"])

    def wait(self):
        return self.process.wait(SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.wait()
        print(self.output)


@pytest.mark.long
def test_a_job_outlives_a_node_and_the_time_limit(tmp_path, monkeypatch):
    args, settings = (endless.__file__, "stop", "checkpoints"), tmp_path / "elf-77.env"
    two_nodes = {"SLURM_JOB_NUM_NODES": "2", "ELF_CONTROLLER_HOST": "127.0.0.1"}
    with Allocation(tmp_path, "--max-restarts=0", "--initial-workers=2", *args, **two_nodes) as first:
        first.expect("source ")
        assert settings.stat().st_mode & 0o777 == 0o600
        shown = subprocess.check_output(["bash", "-c", f". {settings}; echo $ELF_CONTROLLER $ELF_TOKEN"], text=True)
        address, token = shown.split()
        monkeypatch.setenv("ELF_TOKEN", token)
        wait_until(lambda: job_info(address, "77").step > 2)

        lost = first.tasks()[0]
        for child in Path(f"/proc/{lost}/task/{lost}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
        wait_until(lambda: job_info(address, "77").members == 1 and not is_alive(lost))
        step = job_info(address, "77").step + 2
        wait_until(lambda: job_info(address, "77").step >= step)

        first.warn_of_the_time_limit()
        assert (first.wait(), first.requeued) == (0, True)
        assert token not in first.output and not settings.exists()

    (tmp_path / "scontrol-calls").unlink()
    (tmp_path / "stop").touch()
    with Allocation(tmp_path, *args, SLURM_RESTART_COUNT="1") as second:
        assert (second.wait(), second.requeued) == (0, False)
    endless.assert_as_in_one_process(tmp_path / "checkpoints", step + 1)


@pytest.mark.long
def test_a_replica_saves_its_shards_at_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("ELF_TOKEN", "0123456789abcdef" * 4)
    with Allocation(tmp_path, "--replica-size=2", endless.__file__, "stop", "checkpoints") as allocation:
        allocation.expect("source ")
        address = re.search(r"ELF_CONTROLLER=(\S+)", (tmp_path / "elf-77.env").read_text())[1]
        wait_until(lambda: job_info(address, "77").step > 2)
        allocation.warn_of_the_time_limit()
        assert (allocation.wait(), allocation.requeued) == (0, True)
    assert elf.checkpoints(tmp_path / "checkpoints")[-1].path.suffix == ".dcp"
    endless.assert_as_in_one_process(tmp_path / "checkpoints", 3)


def test_a_script_that_crashes_is_not_requeued(tmp_path):
    (tmp_path / "my script.py").write_text("import sys; sys.exit(ascii(sys.argv[1:]))")
    with Allocation(tmp_path, "--max-restarts=0", "my script.py", HOSTILE, "") as allocation:
        assert (allocation.wait(), allocation.requeued) == (1, False)
        assert ascii([HOSTILE, ""]) in allocation.output


@pytest.mark.parametrize("cancelled", [False, True], ids=["too often", "cancelled"])
def test_when_a_job_that_was_told_to_leave_is_not_requeued(tmp_path, cancelled):
    (tmp_path / "idle.py").write_text("import signal; print('idling'); signal.pause()")
    with Allocation(tmp_path, "idle.py", SLURM_RESTART_COUNT="0" if cancelled else "20") as allocation:
        allocation.expect("idling")
        if cancelled:
            os.killpg(allocation.process.pid, signal.SIGTERM)
        else:
            allocation.warn_of_the_time_limit()
        assert (allocation.wait(), allocation.requeued) == (1, False)
        # Only a controller that outlived the signal can say that it never had this job.
        assert ("no job" if cancelled else "ELF_MAX_REQUEUES") in allocation.output


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({"SLURM_JOB_ID": ""}, "usage: sbatch"),
        ({"SLURM_JOB_NUM_NODES": "2"}, "ELF_CONTROLLER_HOST"),
        ({"ELF_MAX_REQUEUES": "many"}, "ELF_MAX_REQUEUES"),
        ({"ELF_CONTROLLER_HOST": "no host"}, "the controller did not start: elf: the address"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, env, named):
    with Allocation(tmp_path, "train.py", **env) as allocation:
        assert allocation.wait() == 1
        assert named in allocation.output
