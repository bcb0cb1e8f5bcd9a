"""The controller over real sockets: lost and replaced streams, limits, and bad messages."""

import gc
import random
import subprocess
import sys

import grpc
import pytest

from elf_controller import create_controller
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT, MAX_MESSAGE_BYTES, MAX_NAME_CHARS, MAX_REASON_CHARS
from support.operating import until
from support.wire import SECONDS, Wire, hello, nonsense, refusal

RUNNING = {"phase": pb.Status.RUNNING, "generation": 1, "holder": True}


@pytest.fixture
def controller():
    with create_controller(lease=2 * SECONDS) as controller:
        yield controller


@pytest.fixture
def wire(controller):
    with Wire(controller.address) as wire:
        yield wire


class TestStreams:
    def test_a_closed_connection_fences_at_once(self, controller, wire):
        with Wire(controller.address) as other:
            survivor = wire.attend(hello("A", initial_workers=2))
            survivor.orders()
            other.attend(hello("B", initial_workers=2)).orders()
        assert survivor.orders(lambda orders: orders.fence).fence == "B: its connection was lost"
        survivor.say(**RUNNING | {"phase": pb.Status.HELD})
        assert survivor.orders(lambda orders: not orders.fence).verdict.seat.size == 1

    def test_silence_fences_after_the_lease(self):
        with create_controller(lease=0.2) as controller, Wire(controller.address) as wire:
            line = wire.attend(hello("A"))
            assert line.orders(lambda orders: orders.fence).fence == "A: it was silent for 0.2 s"

    def test_a_stream_that_another_replaces_is_ended_and_that_is_no_failure(self, wire):
        old, _ = wire.start()
        assert wire.attend(hello("A")).orders().verdict.seat.generation == 1
        assert refusal(old.orders)[0] == "UNAVAILABLE"  # on which a worker connects again
        assert wire.jobs()[0].state == "running"

    def test_a_job_whose_workers_went_before_it_began_leaves_nothing_behind(self, wire):
        line = wire.attend(hello("A", initial_workers=2))
        line.orders()
        assert wire.jobs()[0].state == "waiting"
        line.close()
        until(lambda: not wire.jobs())


class TestLimits:
    def test_message(self, wire):
        line = wire.attend(hello("A", description={"model": "x" * MAX_MESSAGE_BYTES}))
        assert refusal(line.orders)[0] == "RESOURCE_EXHAUSTED"
        _, rendezvous = wire.start()
        assert refusal(wire.put, rendezvous, "key", bytes(MAX_MESSAGE_BYTES))[0] == "RESOURCE_EXHAUSTED"

    @pytest.mark.parametrize("part", ["job", "worker", "name", "host"])
    def test_names(self, wire, part):
        def attend(name):
            message = hello("A")
            setattr(message, part, name)
            return wire.attend(message).orders()

        for name, words in [("", "empty"), ("x" * (MAX_NAME_CHARS + 1), "limit is 253"), ("a\x1b[2J", "printed")]:
            code, details = refusal(attend, name)
            assert code == "INVALID_ARGUMENT" and words in details
        assert attend("é" * MAX_NAME_CHARS).HasField("verdict")

    def test_workers_in_a_job(self, wire, monkeypatch):
        monkeypatch.setattr("elf_controller._core.wait_list.MAX_WORKERS_PER_JOB", 2)
        answers = [wire.attend(hello(worker)).orders().dismissal.reason for worker in "ABC"]
        assert answers == ["", "", "a job has 2 workers at most"]

    def test_jobs(self, wire, monkeypatch):
        monkeypatch.setattr("elf_controller._server.service.MAX_JOBS", 2)
        wire.start("one")
        wire.start("two")
        assert refusal(wire.start, "three") == (
            "RESOURCE_EXHAUSTED",
            "the limit is 2 jobs; `elf forget` drops old ones",
        )
        assert wire.attend(hello("B", "two")).orders().HasField("proposal")

    def test_rendezvous_data(self, wire, monkeypatch):
        monkeypatch.setattr("elf_controller._server.rendezvous.MAX_RENDEZVOUS_BYTES", 10_000)
        _, full = wire.start("one")
        _, other = wire.start("two")
        wire.put(full, "a", bytes(9_500))
        assert refusal(wire.put, full, "b")[0] == refusal(wire.get, full, "b")[0] == "RESOURCE_EXHAUSTED"
        assert [entry.key for entry in wire.get(full, "a")] == ["a"]
        wire.put(other, "a", bytes(9_500))

    def test_long_reasons_and_huge_counts_are_clipped(self, wire):
        line, _ = wire.start(total_steps=2**64 - 1)
        counts = dict.fromkeys(("ballots", "step", "shard"), 2**64 - 1)
        line.say(**RUNNING | {"phase": pb.Status.HELD}, **counts, failure=pb.Failure(reason="x" * 1_000_000))
        verdict = line.orders(lambda orders: orders.verdict.seat.generation == 2).verdict
        assert (len(verdict.reason), verdict.ballots) == (MAX_REASON_CHARS, MAX_COUNT)
        assert wire.jobs()[0].total_steps == wire.events()[-1].step == MAX_COUNT


class TestBadMessages:
    def test_they_neither_crash_the_controller_nor_disturb_another_job(self, controller, wire, caplog):
        dice = random.Random(0)
        bystander, rendezvous = wire.start("bystander")
        wire.put(rendezvous, "key", b"value")

        def seen():
            [job] = wire.jobs("bystander")
            job.step_age_seconds, job.stalled = 0, False  # which move with the clock
            return job, wire.events("bystander")

        before = seen()

        def garbled(message):
            data = bytearray(message.SerializeToString())
            if data and dice.random() < 0.3:
                data[dice.randrange(len(data))] = dice.randrange(256)
            return bytes(data)

        methods = [m for m in pb.DESCRIPTOR.services_by_name["Controller"].methods if m.name != "Attend"]
        with grpc.insecure_channel(controller.address, [("grpc.enable_http_proxy", 0)]) as channel:
            attend, lines = channel.stream_stream("/elf.v1.Controller/Attend"), []
            for turn in range(600):
                if turn % 10 == 0:
                    first = pb.Report(hello=hello(dice.choice("ABCDEFG"), dice.choice(["job", f"job{turn}"])))
                    lines.append(wire.open(attend, garbled(first)))
                dice.choice(lines[-4:]).send(garbled(nonsense(dice, pb.Report)))
                method = dice.choice(methods)
                request = garbled(nonsense(dice, getattr(pb, method.input_type.name), **self.not_all_jobs(method)))
                try:
                    channel.unary_unary(f"/elf.v1.Controller/{method.name}")(request, timeout=SECONDS)
                except grpc.RpcError as error:
                    assert error.code().name != "UNKNOWN" or "DecodeError" in error.details()
            assert len(wire.jobs()) > 10

        assert seen() == before
        assert wire.get(rendezvous, "key")[0].value == b"value"
        bystander.say(**RUNNING | {"phase": pb.Status.ENDED})
        assert bystander.orders().verdict.leader
        gc.collect()  # which is when asyncio logs a task that failed unseen
        assert not [record for record in caplog.records if record.name == "asyncio"]

    @staticmethod
    def not_all_jobs(method):
        """Nor stacks of workers that would keep the call waiting."""
        return {"RemoveWorker": {"job": "job"}, "ListStacks": {"name": "nobody"}}.get(method.name, {})


def test_the_controller_never_imports_torch():
    script = """if True:
        import importlib, pkgutil, sys, elf_controller
        for module in pkgutil.walk_packages(elf_controller.__path__, "elf_controller."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
        elf_controller.create_controller().stop()
        assert "elf_controller._core.job" in sys.modules and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=2 * SECONDS)
