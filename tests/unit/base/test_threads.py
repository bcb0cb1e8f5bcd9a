"""Pooled threads are used again, wait for nothing, and hold on to nothing."""

import gc
import os
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import pytest

from elf._base.threads import call_on_pooled_thread
from support.harness import DEADLINE, wait_until


def pooled_thread():
    return call_on_pooled_thread(threading.current_thread, DEADLINE)


def test_successive_calls_run_on_one_other_thread_whoever_makes_them():
    first = pooled_thread()
    assert first is not threading.current_thread()
    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(pooled_thread).result(DEADLINE) is first


def test_a_call_that_does_not_return_holds_up_neither_the_next_nor_the_exit():
    stuck, released = Future(), threading.Event()

    def hang():
        stuck.set_result(threading.current_thread())
        released.wait(2 * DEADLINE)

    with ThreadPoolExecutor(2) as callers:
        abandoned = callers.submit(call_on_pooled_thread, hang, DEADLINE)
        try:
            assert stuck.result(DEADLINE).daemon
            assert callers.submit(pooled_thread).result(DEADLINE) is not stuck.result()
            assert not abandoned.done()
        finally:
            released.set()


def test_a_call_that_takes_too_long_yields_its_core_and_its_thread_is_not_used_again():
    def priority():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    def spin():
        wait_until(lambda: priority() == 19, "the lowest priority")
        return threading.current_thread()

    usual = priority()
    assert call_on_pooled_thread(spin, 0) is not pooled_thread()
    assert call_on_pooled_thread(priority, DEADLINE) == priority() == usual


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
def test_an_error_reaches_the_caller_and_the_thread_serves_on(kind):
    def fail():
        raise kind("the build failed")

    before = pooled_thread()
    with pytest.raises(kind, match="the build failed"):
        call_on_pooled_thread(fail, DEADLINE)
    assert pooled_thread() is before


class Build:
    def __init__(self, fails):
        self.fails = fails

    def __call__(self):
        if self.fails:
            raise RuntimeError
        return self


@pytest.mark.parametrize("fails", [False, True])
def test_a_function_and_its_outcome_are_freed_without_the_garbage_collector(fails):
    """That could run a process group's destructor, which blocks, on any thread."""
    build = Build(fails)
    reference = weakref.ref(build)
    gc.disable()
    try:
        with suppress(RuntimeError):
            call_on_pooled_thread(build, DEADLINE)
        del build
        assert wait_until(lambda: reference() is None, "it to be freed", DEADLINE / 4)
    finally:
        gc.enable()
