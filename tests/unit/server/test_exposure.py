"""Where a controller may listen."""

import pytest

from elf_controller import create_controller
from elf_controller._server.security import TokenAuth
from elf_proto._address import Address
from elf_proto._errors import UsageError


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_beyond_loopback_takes_a_token_or_a_flag(monkeypatch, address):
    for options in ({"address": address}, {"http": address}):
        with pytest.raises(UsageError, match=r"ELF_TOKEN.*--insecure"):
            create_controller(**options)
    TokenAuth().check_exposure(Address.parse(address), insecure=True)
    monkeypatch.setenv("ELF_TOKEN", "s3cret-of-this-test")
    TokenAuth().check_exposure(Address.parse(address), insecure=False)


def test_what_counts_as_loopback():
    hosts = ["127.0.0.1", "127.8.0.2", "::1", "LocalHost", "0.0.0.0", "::", "192.0.2.1", "localhost.example", "0"]
    assert [host for host in hosts if Address(host, 1).is_loopback] == hosts[:4]
