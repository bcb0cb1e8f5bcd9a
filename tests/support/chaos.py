"""Real processes under a seeded schedule of faults: `make chaos CHAOS='--seed 1 --faults 500'`.

Faults come in bursts, so that some land in the recovery from others. After each burst the job must get further than
it has ever been. Every step that any worker commits is compared with one plain process. The seed fixes the schedule,
but not what each process is doing when its fault arrives.
"""

import argparse
import functools
import io
import itertools
import os
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter, deque
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import elf
from support import replicas, streams
from support.harness import DEADLINE, Cluster, ControllerProcess, wait_until
from support.regression import SAMPLES, batches, dataset
from support.replicas import whole

BATCH_SIZE = 8
STEP_SECONDS = 0.01
CHECKPOINT_EVERY = 10
TOLERANCE = 1e-9
FEWEST, MOST = 3, 5  # workers
ODDS = {"kill": 25, "leave": 18, "join": 20, "freeze, thaw": 16, "freeze, kill": 6, "controller": 11, "kill all": 4}


# The job


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
        # Never updated. Its gradient shows how often each sample is in the gradient that was committed.
        self.marks = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self, index, x, y):
        return F.mse_loss(self.layers(x), y) + self.marks[index].mean()

    def weights(self):
        return nn.utils.parameters_to_vector(whole(each.detach()) for each in self.layers.parameters()).tolist()


def build(device):
    """Unlike Adam, this optimizer does not blow rounding errors up over many thousands of steps."""
    torch.manual_seed(0)
    model = Net().to(device, torch.float64)
    if dist.is_initialized():
        replicas.shard([model.layers[0], model], device)
    optimizer = torch.optim.SGD(model.layers.parameters(), lr=0.005, momentum=0.5, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 37)
    return model, optimizer, schedule, torch.utils.data.TensorDataset(torch.arange(SAMPLES), *dataset().tensors)


def as_stream(data):
    """Uneven shards and an empty one, in fewer lanes than there may be workers."""
    shards = [range(*each) for each in itertools.pairwise([0, 17, 17, 20, 31, 44, SAMPLES])]
    return elf.Stream(shards, iter, lanes=4, window=3, transform=lambda indices, _: [data[index] for index in indices])


def train(actor, folder, stream):
    replicas.join_process_group(actor)
    model, optimizer, schedule, data = build(actor.device)
    model(*(column.to(actor.device) for column in data[:2])).backward()  # a GPU's first use takes seconds
    actor.tell("warm")
    actor._pipe.recv_bytes()
    ledger = elf.State(uses=[0] * SAMPLES)
    options = {"checkpoint_dir": folder / "checkpoints", "checkpoint_every": CHECKPOINT_EVERY}
    options["connect_timeout"] = DEADLINE  # on a busy machine the controller can be slow to restart
    with elf.Trainer(model, optimizer, state={"schedule": schedule, "ledger": ledger}, **options) as trainer:
        loading = {"num_workers": os.getpid() % 2} if stream else {}
        for step in trainer.steps(as_stream(data) if stream else data, batch_size=BATCH_SIZE, **loading):
            for part in step:
                step.backward(model(*part))
                step.add(samples=len(part[0]), stop=int((folder / "stop").exists()))
                time.sleep(STEP_SECONDS)
            uses = (whole(model.marks.grad) * step.totals["samples"]).round().tolist()
            ledger.uses = [before + now for before, now in zip(ledger.uses, uses, strict=True)]
            optimizer.step()
            schedule.step()
            actor.tell("step", (step.index, model.weights()))
            if step.ends_epoch:
                assert set(ledger.uses) == {step.epoch + 1}, f"after epoch {step.epoch} the uses are {ledger.uses}"
                if step.totals["stop"] and trainer.rank < int(os.environ.get("WORLD_SIZE", "1")):  # the first replica
                    break
    return {"leader": trainer.is_leader, "weights": model.weights(), "epochs": int(ledger.uses[0])}


def plain_steps(stream):
    """The weights after each step of one plain process."""
    model, optimizer, schedule, data = build("cpu")
    of_stream = (
        [int(each[0]) for each in batch] for *_, batch in streams.batches(as_stream(data), batch_size=BATCH_SIZE)
    )
    for indices in of_stream if stream else batches(SAMPLES, batch_size=BATCH_SIZE):
        optimizer.zero_grad()
        model(*data[indices]).backward()
        optimizer.step()
        schedule.step()
        yield model.weights()


# The faults


class Fault(NamedTuple):
    kind: str
    victim: int
    delay: float  # seconds since the fault before
    leases: float  # how long a freeze lasts


def bursts(seed, count):
    rng = random.Random(seed)
    kinds = rng.choices(list(ODDS), list(ODDS.values()), k=count)
    if count >= len(ODDS):
        kinds[: len(ODDS)] = rng.sample(list(ODDS), len(ODDS))  # a short run, too, has every kind
    faults = [Fault(kind, rng.randrange(60), rng.expovariate(25), rng.uniform(0.2, 2)) for kind in kinds]
    while faults:
        size = rng.choice([1, 1, 2, 2, 3, 4])
        yield faults[:size]
        faults = faults[size:]


class Replica:
    """Several processes in the place of one. Signals go to one of them, and its siblings must follow by themselves."""

    def __init__(self, cluster, size, *arguments):
        place = len(cluster.processes) // size % size
        self._all = [cluster.spawn(*arguments, env=each) for each in replicas.process_group_variables(size)]
        victim = self._victim = self._all[place]
        self.name, self.signal, self.told = victim.name, victim.signal, victim.told

    @property
    def alive(self):
        return any(each.alive for each in self._all)

    @property
    def output(self):
        return "\n".join(each.output for each in self._all)

    def wait_for(self, kind):
        for each in self._all:
            each.wait_for(kind)

    def resume(self):
        for each in self._all:
            each.resume()

    def exit_code(self):
        for each in self._all:
            errors = [error for error in each.told("error") if isinstance(error, AssertionError | elf.UsageError)]
            assert not errors, self.output
        return self._victim.exit_code()

    def result(self):
        first, *others = [each.result() for each in self._all]
        assert all(each == first | {"leader": False} for each in others)
        return first


class Chaos:
    def __init__(self, folder, controller, cluster, lease, spares, stream, replica_size):
        self._folder, self._controller, self._lease = folder, controller, lease
        spawn = functools.partial(Replica, cluster, replica_size) if replica_size > 1 else cluster.spawn
        self._spawn = functools.partial(spawn, train, folder, stream)
        self._spares = deque(self._spawn() for _ in range(spares))
        self._workers = []  # that have been let in, and have not been seen to exit
        self._exits = {}  # for those that were told to go, the codes that they may exit with
        self._frozen = {}  # for each, when it gets which signal
        self._checked = Counter()
        self._plain = plain_steps(stream)
        self._expected = [next(self._plain)]  # now, since the first step takes seconds of imports
        self.faults, self.waits, self.comparisons, self.worst = Counter(), [], 0, 0.0

    @property
    def steps(self):
        return len(self._expected)

    def start(self):
        self._refill()
        self._wait(lambda: any(self._folder.glob("checkpoints/step-*")), "a first checkpoint")

    def strike(self, burst):
        for fault in burst:
            time.sleep(fault.delay)
            self._inject(fault)
        self._refill()
        began, target = time.monotonic(), self.steps + 3
        self._wait(lambda: self.steps >= target, f"progress after {burst}")
        self.waits.append(time.monotonic() - began)

    def finish(self):
        """Ends the job once every worker that is left has come back into it, and returns its number of epochs."""
        self._wait(lambda: not self._frozen and self._workers == self._healthy(), "the last faults to end")
        seen = self._checked.copy()
        self._wait(lambda: all(self._checked[w] > seen[w] + 1 for w in self._workers), "every worker to train")
        (self._folder / "stop").touch()
        results = [worker.result() for worker in self._workers]
        for worker in self._workers:
            self._compare(worker)
        assert sum(result["leader"] for result in results) == 1, "the job must have one leader"
        assert all(result["weights"] == results[0]["weights"] for result in results), "the members' weights differ"
        last_step, weights = self._workers[0].told("step")[-1]  # after a resume, not the furthest that was seen
        assert results[0]["weights"] == weights
        assert elf.load_checkpoint(self._folder / "checkpoints")["step"] == last_step + 1
        return results[0]["epochs"]

    def _healthy(self):
        return [worker for worker in self._workers if worker not in self._exits]

    def _inject(self, fault):
        candidates = [worker for worker in self._healthy() if worker not in self._frozen]
        kind = fault.kind if candidates or fault.kind == "controller" else "join"
        kind = "kill" if kind == "join" and candidates and len(self._healthy()) >= MOST else kind
        victim = candidates[fault.victim % len(candidates)] if candidates else None
        self.faults[kind] += 1
        if kind == "join":
            self._join()
        elif kind == "controller":
            self._controller.kill()
            self._controller.start()
        elif kind == "kill all":
            for worker in self._workers:
                self._send(worker, signal.SIGKILL)
        elif kind.startswith("freeze"):
            victim.signal(signal.SIGSTOP)
            ending = signal.SIGCONT if kind == "freeze, thaw" else signal.SIGKILL
            self._frozen[victim] = (time.monotonic() + fault.leases * self._lease, ending)
        else:
            self._send(victim, signal.SIGKILL if kind == "kill" else signal.SIGTERM)

    def _send(self, worker, number):
        if number != signal.SIGCONT:
            # A worker that has not made its Trainer yet has no handler for SIGTERM.
            self._exits.setdefault(worker, set()).update({-number, 143} if number == signal.SIGTERM else {-number})
        self._frozen.pop(worker, None)
        with suppress(ProcessLookupError):  # a leaver may have gone already
            worker.signal(number)

    def _join(self):
        worker = self._spares.popleft()
        self._spares.append(self._spawn())
        worker.wait_for("warm")
        worker.resume()
        self._workers.append(worker)

    def _refill(self):
        while len(self._healthy()) < FEWEST:
            self._join()

    def _wait(self, condition, what):
        def done():
            self._tend()
            return condition()

        wait_until(done, what, DEADLINE)

    def _tend(self):
        for worker, (due, number) in list(self._frozen.items()):
            if time.monotonic() > due:
                self._send(worker, number)
                self._refill()
        for worker in list(self._workers):
            if not worker.alive:
                code, codes = worker.exit_code(), self._exits.get(worker, set())
                if "the job went on without this replica" in worker.output:  # a worker by itself would come back
                    codes = codes | {1}
                assert code in codes, f"{worker.name} exited with {code}:\n{worker.output}"
                self._workers.remove(worker)
                self._frozen.pop(worker, None)
                self._refill()
            self._compare(worker)

    def _compare(self, worker):
        for index, weights in worker.told("step")[self._checked[worker] :]:
            while index >= self.steps:
                self._expected.append(next(self._plain))
            error = max(abs(ours - plain) for ours, plain in zip(weights, self._expected[index], strict=True))
            assert error < TOLERANCE, f"after step {index} the weights of {worker.name} are off by {error:g}"
            self._checked[worker] += 1
            self.comparisons, self.worst = self.comparisons + 1, max(self.worst, error)


def run(folder, seed, faults, device="cpu", lease=1.0, stream=False, replica_size=1):
    """Raises AssertionError if a check fails, and returns a summary otherwise."""
    began = time.monotonic()
    with ExitStack() as stack:
        controller = ControllerProcess(folder, lease).start()
        stack.callback(controller.kill)
        cluster = Cluster(folder, device, address=controller.address)
        stack.enter_context(redirect_stdout(io.StringIO()))  # closing prints every log, and they are in the folder
        stack.callback(cluster.close)
        spares = 2 if device == "cpu" else 10 // replica_size
        chaos = Chaos(folder, controller, cluster, lease, spares, stream, replica_size)
        chaos.start()
        for burst in bursts(seed, faults):
            chaos.strike(burst)
        epochs = chaos.finish()
    logs = "".join(process.output for process in cluster.processes)
    assert "drifted" not in logs, "some member's weights had to be repaired"
    seconds = time.monotonic() - began
    kinds = "; ".join(f"{kind}: {chaos.faults[kind]}" for kind in ODDS)
    return (
        f"seed {seed} on {device}, lease {lease:g} s: {chaos.faults.total()} faults in {seconds:.0f} s\n"
        f"  {kinds}\n"
        f"  {len(cluster.processes)} processes, {logs.count('evicted, and joining again')} returns from an eviction, "
        f"{logs.count('resumed from a checkpoint')} resumes from a checkpoint\n"
        f"  no hang: new steps came {statistics.median(chaos.waits):.2f} s after a burst (median), "
        f"and {max(chaos.waits):.2f} s at most\n"
        f"  each sample once in each of {epochs} epochs ({chaos.steps} steps)\n"
        f"  weights within {chaos.worst:.0e} of one plain process, in {chaos.comparisons} comparisons"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--lease", type=float, default=1.0, help="in seconds")
    parser.add_argument("--stream", action="store_true", help="train on shards, some workers with a loader process")
    parser.add_argument("--replica-size", type=int, default=1, help="how many processes shard the model with FSDP")
    options = parser.parse_args()
    if min(options.faults, options.replica_size) < 1:
        parser.error("--faults and --replica-size must be 1 or more")
    torch.set_num_threads(1)
    folder = Path(tempfile.mkdtemp(prefix="elf-chaos-"))
    print(f"The logs are in {folder}, and stay there if a check fails.", flush=True)
    print(run(folder, **vars(options)))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
