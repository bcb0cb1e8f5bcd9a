"""Loader processes work ahead, last as long as their worker, and hide neither its death nor its leave."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch.utils.data import Dataset, get_worker_info

import elf
from elf._data.loader import Loader, Request
from support.both_ways import disturbed
from support.harness import DEADLINE, await_go, kill, pause, wait_until
from support.regression import SAMPLES, SCHEDULE, assert_finished, batches, build, dataset


class Traced(Dataset):
    """The regression's data. Each load leaves a line in `trace`: the process, and the index."""

    def __init__(self, trace, samples=SAMPLES):
        self.trace, self.data = trace, dataset(samples)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        with self.trace.open("a") as file:
            file.write(f"{os.getpid()} {index}\n")
        return self.data[index]


class Stuck(Traced):
    def __getitem__(self, index):
        super().__getitem__(index)
        time.sleep(2 * DEADLINE)


def loads(folder, name):
    trace = folder / name
    return [tuple(map(int, line.split())) for line in trace.read_text().splitlines()] if trace.exists() else []


def processes(folder, name):
    return {pid for pid, _ in loads(folder, name)}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def train(actor, folder, schedule=None, validation=None):
    model, optimizer, warm_up = build()
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}) as trainer:
        for step in trainer.steps(Traced(folder / actor.name), **SCHEDULE | {"num_workers": 2} | (schedule or {})):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
                actor.at("inside", step.index, trainer)
            optimizer.step()
            warm_up.step()
            actor.tell("step", (step.index, trainer.world_size))
            actor.at("after", step.index, trainer)
            if validation and step.ends_epoch and step.epoch % 40 == 0:
                data = validation(folder / f"{actor.name}-validation", 4)
                totals = trainer.evaluate(data, lambda batch: {"n": len(batch[0])}, micro_batch_size=1, num_workers=2)
                assert totals == {"n": 4}
    assert not any(map(is_running, processes(folder, actor.name)))
    return {"weights": model.state_dict(), "leader": trainer.is_leader, "run_id": trainer.run_id}


def test_the_same_processes_serve_every_epoch_and_generation_and_end_with_their_worker(cluster, tmp_path):
    survivor, joiner = disturbed(cluster, tmp_path, function=train)
    assert_finished([survivor, joiner])
    for worker in cluster.processes:
        assert len(processes(tmp_path, worker.name) - {worker.pid}) == 2
        wait_until(lambda w=worker: not any(map(is_running, processes(tmp_path, w.name))), "the loaders to end")


def test_prefetching_crosses_an_epochs_end_and_follows_a_change_of_members(cluster, tmp_path):
    schedule = {"num_workers": 1, "prefetch_factor": 2}
    a, _ = cluster.start(train, [{("after", 6): pause}, {("inside", 2): kill}], tmp_path, schedule)
    a.reached("after", 6)  # the first epoch's last step
    steps = list(batches(SAMPLES, **SCHEDULE))
    ahead = steps[7] + steps[8]
    wait_until(lambda: [index for _, index in loads(tmp_path, a.name)][-len(ahead) :] == ahead, "two whole batches")
    a.resume()
    assert_finished([a])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_process_group_is_still_a_graceful_leave(cluster, tmp_path, number):
    a, b = cluster.start(train, [{("after", 3): await_go}, {("after", 3): await_go}], tmp_path)
    b.reached("after", 3)
    os.killpg(b.pid, number)
    assert_finished([a])
    assert isinstance(b.error(), SystemExit if number == signal.SIGTERM else KeyboardInterrupt)
    assert not cluster.events("failure", "recovery")


def test_processes_forked_with_a_workers_sockets_do_not_hide_its_death(make_cluster, tmp_path):
    cluster = make_cluster(lease=2 * DEADLINE)
    a = cluster.spawn(train, tmp_path, validation=Traced, initial_workers=2)
    b = cluster.spawn(train, tmp_path, validation=Stuck, initial_workers=2)
    wait_until(lambda: len(processes(tmp_path, f"{b.name}-validation")) == 2, "both of its loaders to be stuck")
    b.signal(signal.SIGKILL)
    assert_finished([a])
    assert [event.cause for event in cluster.events("failure")] == ["disconnected"]


def test_four_processes_over_200_short_epochs(cluster, tmp_path):
    schedule = {"batch_size": 50, "epochs": 200}
    scripts = [{}, {("inside", 100): kill}, {}]
    a, b, c = cluster.start(train, scripts, tmp_path, schedule | {"num_workers": 4}, validation=Traced)
    a.wait_for("step", lambda step: step == (100, 2))
    assert_finished([a, c], **schedule)
    assert [(event.worker, event.cause) for event in cluster.events("failure")] == [(b.name, "disconnected")]
    assert len(processes(tmp_path, a.name)) == 4


class Opened(Dataset):
    """As with an HDF5 file, which each loader process must open for itself."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.handle


def open_dataset(number):
    get_worker_info().dataset.handle = 100 + number


def load_opened(actor):
    with closing(Loader(Opened(), actor.device, {"num_workers": 1, "worker_init_fn": open_dataset})) as loader:
        return loader.load(Request(0, [0, 1]), iter(())).tolist()


def test_worker_init_fn_finds_the_users_dataset(cluster):
    assert cluster.spawn(load_opened).result() == [100, 100]
