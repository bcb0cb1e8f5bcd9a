"""A frozen controller closes no connection, so only gRPC's pings can tell."""

import os
import signal

import elf
from elf_proto import _client
from support.harness import pause, prepared, wait_until
from support.regression import assert_close, plain, train

PING_TIMES = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")


def hasten_pings(actor):
    """Only the times that elf sets: for one that it leaves out, gRPC takes a minute."""
    _client._OPTIONS = [(name, value // 10 if name in PING_TIMES else value) for name, value in _client._OPTIONS]


def test_the_pings_take_the_documented_30_seconds():
    interval, *timeouts = (dict(_client._OPTIONS)[name] for name in PING_TIMES)
    assert {interval + timeout for timeout in timeouts} == {30_000}


def test_a_finish_with_a_frozen_controller_ends_in_a_checkpoint_once_a_ping_is_missed(standing, tmp_path):
    controller, cluster = standing()
    options = {"checkpoint_dir": tmp_path / "saved", "controller_timeout": 0.5}
    worker = cluster.spawn(prepared, [hasten_pings], train, script={("after", 2): pause}, **options)
    worker.reached("after", 2)
    os.kill(controller._process.pid, signal.SIGSTOP)
    worker.resume()
    wait_until(lambda: worker.told("error"), "the worker to give up", timeout=30)  # 3 s, and room for a busy host
    assert isinstance(worker.error(), elf.ControllerError)
    assert f"no controller answers at {controller.address}" in str(worker.error())
    assert_close(elf.load_checkpoint(tmp_path / "saved")["model"], plain())
