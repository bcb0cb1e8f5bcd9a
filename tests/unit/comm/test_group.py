"""A group's life, where that takes no peer."""

from concurrent.futures import Future
from unittest.mock import Mock, patch

from elf._base.settings import resolve
from elf._comm.control_channel import ControlChannel
from elf._comm.group import Group, GroupCallbacks
from elf_proto import elf_pb2 as pb


def test_a_groups_own_thread_can_ask_whether_it_is_freed():
    """It does when its failed build makes the worker drop several groups at once."""
    answer = Future()

    def on_built(group, failure):
        answer.set_result(group.freed())

    group = Group(pb.Seat(generation=1, size=1), resolve(), None, GroupCallbacks(on_built, None))
    group.start(None, "127.0.0.1", 1)
    assert answer.result(60) is False
    group.abort("the test is over")
    assert group.freed(60)


def test_a_second_abort_keeps_the_first_reason_and_touches_no_descriptor():
    """The group's thread is closing them by then, and their numbers may be another group's."""
    group = Group(pb.Seat(generation=1, size=1), resolve(), None, GroupCallbacks(Mock(), None))
    group.start(None, "127.0.0.1", 1)
    with patch.object(ControlChannel, "interrupt") as interrupt:
        group.abort("the cause")
        group.abort("a symptom")
    assert (group.error, interrupt.call_count) == ("the cause", 1)
    assert group.freed(60)
