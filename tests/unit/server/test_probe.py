"""What a kubelet asks."""

import socket

import pytest

from elf_controller._server.kubernetes.probe import serve_probe
from elf_proto._address import Address
from support.operating import fetch


@pytest.mark.parametrize("host", ["127.0.0.1", *["[::1]"] * socket.has_dualstack_ipv6()])
def test_it_is_answered_in_either_address_family(host):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serve_probe(Address("0.0.0.0", port), [False, True].pop):
        assert [fetch(f"http://{host}:{port}/")[0] for _ in range(2)] == [200, 503]
