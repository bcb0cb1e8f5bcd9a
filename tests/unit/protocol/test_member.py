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
