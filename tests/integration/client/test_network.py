"""Workers on separate hosts, and partitions between them."""

import json
import threading
import time

import pytest

import elf
from support.harness import Cluster, await_go, await_workers, is_evicted, pause, prepared, protocol_state, wait_until
from support.network import Network, obstacle
from support.regression import assert_finished, sizes, train

LEASE = 1.5
PORT = 29600
CUT = {("after", 3): pause}


def serve(actor, address):
    with elf.create_controller(address, lease=LEASE, insecure=True):
        actor.tell("listening")
        threading.Event().wait()


class Site:
    """A controller on the host "controller", and a host for each worker, which is named after it."""

    def __init__(self, folder, ipv6=False, by_name=False):
        self.network = Network(folder, ["controller", *"abcd"], ipv6)
        host = self.network.addresses["controller"]
        listen = f"[{host}]:{PORT}" if ipv6 else f"{host}:{PORT}"
        self._cluster = Cluster(folder, address=f"controller.test:{PORT}" if by_name else listen)
        self._controller = self._spawn("controller", serve, listen, env={"ELF_LOG_FORMAT": "json"})

    def _spawn(self, name, *arguments, **options):
        return self._cluster.spawn(prepared, [self.network.entrance(name)], *arguments, name=name, **options)

    def spawn(self, name, **options):
        self._controller.wait_for("listening")
        return self._spawn(name, train, **options)

    def start(self, **scripts):
        return [self.spawn(host, script=script, initial_workers=len(scripts)) for host, script in scripts.items()]

    def cut(self, workers, these, those):
        """Once all have paused after step 3."""
        for worker in workers:
            worker.reached("after", 3)
        self.network.cut(these, those)
        for worker in workers:
            worker.resume()

    def events(self, kind):
        lines = [json.loads(line) for line in self._controller.output.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] == kind]

    def evicted(self):
        return sorted(event["worker"] for event in self.events("failure"))

    def close(self):
        self._cluster.close()
        self.network.close()


@pytest.fixture
def make_site(tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    sites = []

    def make(**options):
        sites.append(Site(tmp_path, **options))
        return sites[-1]

    yield make
    for site in sites:
        site.close()


@pytest.fixture
def site(make_site):
    return make_site()


def last_step(process):
    return process.told("step")[-1][0]


@pytest.mark.parametrize("by_name", [False, True], ids=["address", "name"])
@pytest.mark.parametrize("ipv6", [False, True], ids=["IPv4", "IPv6"])
def test_separate_hosts_find_each_other_with_no_setting(make_site, ipv6, by_name):
    site = make_site(ipv6=ipv6, by_name=by_name)
    a, b = site.start(a={("after", 2): await_go}, b={("after", 2): await_go})
    a.reached("after", 2)
    assert_finished([a, b, site.spawn("c", host="c.test" if by_name else None)])
    assert sizes(a) == [2, 3]


@pytest.mark.parametrize(("host", "address"), [("myself.test", "127.0.1.1"), ("172.17.0.1", "172.17.0.1")])
def test_a_joiner_that_peers_cannot_reach_is_refused_and_the_job_is_undisturbed(site, host, address):
    a, b = site.start(a=CUT, b={})
    a.reached("after", 3)
    error = site.spawn("c", host=host).error()
    assert isinstance(error, elf.Refused)
    assert f"cannot be reached at {address}" in str(error)
    a.resume()
    assert_finished([a, b])
    assert not site.events("recovery")


@pytest.mark.parametrize("others", [["controller", "a", "b"], ["controller"]], ids=["everyone", "the controller"])
def test_a_worker_that_is_cut_off_is_evicted_and_comes_back(site, others):
    # Cut off from the controller alone, it could train on to the end, so the others wait for the verdict.
    stay = CUT | {("before", 5): await_recovery, ("after", 8): await_workers(3)}
    a, b, c = site.start(a=stay, b=stay, c=CUT)
    site.cut([a, b, c], ["c"], others)
    a.reached("after", 8)
    assert last_step(c) <= 4
    site.network.heal()
    assert_finished([a, b, c])
    assert site.evicted() == ["c"]
    assert sizes(a) == [3, 2, 3]


def await_recovery(actor, trainer):
    wait_until(lambda: protocol_state(trainer).assignment.size == 2)


def test_of_two_workers_that_cannot_reach_each_other_one_is_left_out_with_the_reason(site):
    a, b, c = site.start(a=CUT, b=CUT, c=CUT)
    site.cut([a, b, c], ["b"], ["c"])
    a.result()
    (failure,) = site.events("failure")
    assert "cannot be reached" in failure["reason"]
    kept, left_out = {"b": (c, b), "c": (b, c)}[failure["worker"]]
    assert_finished([a, kept])
    assert last_step(left_out) == 3
    assert isinstance(left_out.error(), SystemExit | elf.Refused)  # the job had ended, or it could not join again


def test_of_two_halves_only_the_controllers_goes_on_and_the_other_comes_back(site):
    stay = CUT | {("after", 8): await_go, ("after", 12): await_workers(4)}
    workers = a, _, c, d = site.start(a=stay, b=stay, c=CUT, d=CUT)
    site.cut(workers, ["controller", "a", "b"], ["c", "d"])
    a.reached("after", 8)
    assert last_step(c) == last_step(d) == 3
    site.network.heal()
    assert_finished(workers)
    assert site.evicted() == ["c", "d"]


def test_of_two_halves_that_both_reach_the_controller_only_one_goes_on(site):
    workers = site.start(a=CUT, b=CUT, c=CUT, d=CUT)
    site.cut(workers, ["a", "b"], ["c", "d"])
    for worker in workers:
        worker.exit_code()
    went_on = [worker for worker in workers if last_step(worker) > 3]
    assert "".join(worker.name for worker in went_on) in ("ab", "cd")
    assert_finished(went_on)
    assert not any(worker.told("result") for worker in workers if worker not in went_on)


def await_a_verdict(actor, trainer):
    wait_until(lambda: protocol_state(trainer).assignment.generation > 1 or is_evicted(trainer))


def test_with_the_controller_cut_off_from_all_training_goes_on_and_no_one_is_evicted(site):
    script = CUT | {("after", 12): await_a_verdict, ("after", 14): await_workers(2)}
    workers = site.start(a=script, b=script)
    site.cut(workers, ["controller"], ["a", "b"])
    for worker in workers:
        worker.reached("after", 12)
    time.sleep(2 * LEASE)  # all leases run out
    assert not site.evicted()
    site.network.heal()
    assert_finished(workers)
