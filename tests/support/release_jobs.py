"""Leads a job of `release_programs` through its kill, leave and joins, on a release's code or today's."""

import itertools

import torch

from support.harness import wait_until
from support.release_programs import SIZES, fit_plainly, train_plainly, values
from support.releases import without_actor


class Job:
    """`versions` has "old" or "new" for each of its four workers.

    w0 and w1 start, and w0 is killed. w2 joins, and w1 leaves. w3 joins, and finishes the job with w2.
    """

    def __init__(self, cluster, spawn_released, versions, program, **options):
        self.processes, self._cluster, self._spawn_released = [], cluster, spawn_released
        self._versions, self._program, self._options = versions.split(), program, options

    def start(self):
        """Returns once w1 is alone, and holds the job."""
        self._add(initial_workers=2, founder=True)
        self._add(initial_workers=2)
        self._await_hold("first join")
        return self

    def finish(self):
        """The leader's result, which the other member must share."""
        for cue in ("first join", "second join"):
            self._await_hold(cue)
            self._add()
            (self._cluster.folder / f"{cue}.go").touch()
        leaver, *last = (process.result() for process in self.processes[1:])
        assert not leaver["leader"] and sorted(result["leader"] for result in last) == [False, True]
        assert_same(last[0]["weights"], last[1]["weights"])
        result = next(result for result in last if result["leader"])
        assert [size for size, _ in itertools.groupby(result["sizes"])] == SIZES
        changes = [(event.kind, event.worker) for event in self._cluster.events("failure", "leave", "refusal")]
        assert changes == [("failure", "w0"), ("leave", "w1")]
        return result

    def _add(self, initial_workers=1, **options):
        cluster, number = self._cluster, len(self.processes)
        name, call, options = f"w{number}", (self._program, cluster.folder), self._options | options
        if self._versions[number] == "old":
            env = {"ELF_CONTROLLER": cluster.address, "ELF_NAME": name, "ELF_INITIAL_WORKERS": str(initial_workers)}
            process = self._spawn_released(*call, env=env, **options)
        else:
            process = cluster.spawn(without_actor, *call, name=name, initial_workers=initial_workers, **options)
        self.processes.append(process)
        self._await(lambda: name in cluster.workers(), f"{name} to say hello")

    def _await_hold(self, cue):
        self._await((self._cluster.folder / f"{cue}.held").exists, f"the job to hold for its {cue}")

    def _await(self, condition, what):
        wait_until(lambda: condition() or not self.processes[-1].alive, what)
        assert condition(), f"a worker ended while the test waited for {what}:\n{self.processes[-1].output}"


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_trained_as_plain(result, width=8):
    weights, losses, evaluations = train_plainly(result["batches"], width)
    assert_same(dict(result["weights"]), dict(weights), 1e-8)
    assert_same(result["losses"], losses, 1e-8)
    for step, totals in result["evaluations"]:
        assert_same(totals, evaluations[step], 1e-8)
    assert repr(result["values"]) == repr(values())


def assert_fitted_as_plain(result):
    assert_same(result["weights"], fit_plainly(len(result["sizes"])), 1e-8)
