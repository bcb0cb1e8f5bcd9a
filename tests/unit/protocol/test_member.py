"""What a member keeps of the controller's orders."""

from elf._protocol.member import Member
from elf_proto import elf_pb2 as pb


def test_the_incarnation_is_that_of_the_newest_orders_but_never_that_of_a_dismissal():
    """A worker comes back with it, to say whose state it holds."""
    member = Member()
    for incarnation in ("before a restart", "the job that it trained in"):
        member.on_orders(pb.Orders(incarnation=incarnation))
        assert member.incarnation == incarnation
    member.on_orders(pb.Orders(incarnation="a namesake", dismissal=pb.Dismissal(kind=pb.Dismissal.EVICTED)))
    assert member.incarnation == "the job that it trained in"


def test_a_stop_in_a_debugger_excuses_the_rest_of_that_round_and_no_more():
    member = Member()

    def is_blamed(generation, *, debugs):
        member.on_orders(pb.Orders(verdict=pb.Verdict(seat=pb.Seat(generation=generation))))
        member.on_debugger(debugs)
        member.on_debugger(False)
        member.on_orders(pb.Orders(fence="another has timed out"), busy=True)
        return member.status().busy

    assert [is_blamed(1, debugs=True), is_blamed(2, debugs=False)] == [False, True]
