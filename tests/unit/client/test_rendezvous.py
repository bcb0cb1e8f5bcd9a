"""A worker's rendezvous keys ride on its stream if they can, and take calls of their own if they cannot."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from elf._client.relay import KeyRelay
from elf._client.rendezvous import RendezvousStore
from elf_proto import elf_pb2 as pb
from support.harness import DEADLINE, wait_until

ENTRY = pb.Entry(key="theirs", value=b"2")


@pytest.fixture
def client():
    client = Mock()
    client.stub.GetKeys.return_value = pb.GetKeysResponse(entries=[ENTRY])
    return client


def start(client, *, relays_keys=True, timeout=DEADLINE):
    relay = KeyRelay(report_now=Mock())
    relay.on_orders(pb.Orders(relays_keys=relays_keys))
    return relay, RendezvousStore(client, relay, pb.Rendezvous(generation=1), timeout)


def next_report(relay):
    """Everything up to a query."""
    report = pb.Report()
    wait_until(lambda: relay.fill(report) or report.queries)
    return report


def test_with_a_relay_there_is_no_call(client):
    relay, store = start(client)
    store.set("own", "1")
    with ThreadPoolExecutor(1) as pool:
        values = pool.submit(store.multi_get, ["own", "theirs"])
        report = next_report(relay)
        relay.on_orders(pb.Orders(answers=[pb.KeyAnswer(number=report.queries[0].number, entries=[ENTRY])]))
    assert values.result() == [b"1", b"2"]
    assert ([put.entry.key for put in report.puts], report.queries[0].keys) == (["own"], ["theirs"])
    assert not client.stub.mock_calls


def test_a_controller_that_relays_nothing_gets_calls(client):
    relay, store = start(client, relays_keys=False)
    store.set("own", "1")
    assert store.multi_get(["theirs"]) == [b"2"]
    relay.fill(report := pb.Report())
    assert report == pb.Report() and client.stub.PutKey.call_count == 1


def test_a_query_whose_stream_ends_goes_on_as_a_call(client):
    relay, store = start(client)
    with ThreadPoolExecutor(1) as pool:
        values = pool.submit(store.multi_get, ["theirs"])
        next_report(relay)
        relay.close()
    assert values.result() == [b"2"]


def test_a_query_has_a_deadline(client):
    with pytest.raises(TimeoutError, match="did not publish its address"):
        start(client, timeout=0.01)[1].multi_get(["theirs"])
