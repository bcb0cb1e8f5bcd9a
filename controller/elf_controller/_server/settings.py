"""A controller's settings, checked before anything is opened."""

import math
import numbers
from dataclasses import dataclass
from os import PathLike
from typing import Self

from elf_controller._server.security import Tls, TokenAuth
from elf_proto._address import Address
from elf_proto._client import prepare_grpc
from elf_proto._errors import UsageError
from elf_proto._paths import expand_home

DEFAULT_LEASE = 10.0


@dataclass(frozen=True)
class Settings:
    listen: Address
    http: Address | None
    state: str | PathLike[str] | None
    lease: float
    auth: TokenAuth
    tls: Tls | None

    @classmethod
    def parse(
        cls,
        address: str,
        *,
        state: str | PathLike[str] | None = None,
        lease: float = DEFAULT_LEASE,
        http: str | None = None,
        tls_cert: str | PathLike[str] | None = None,
        tls_key: str | PathLike[str] | None = None,
        insecure: bool = False,
    ) -> Self:
        """From the arguments of `create_controller`, and `ELF_TOKEN`."""
        if not (isinstance(lease, numbers.Real) and 0 < float(lease) < math.inf):
            raise UsageError(f"the lease must be a positive number of seconds, not {lease!r}")
        listen, web, auth = Address.parse(address), None if http is None else Address.parse(http), TokenAuth()
        for exposed in filter(None, (listen, web)):
            auth.check_exposure(exposed, insecure)
        prepare_grpc()
        state, tls_cert, tls_key = (path and expand_home(path) for path in (state, tls_cert, tls_key))
        tls = None if tls_cert is None and tls_key is None else Tls(tls_cert, tls_key)
        return cls(listen, web, state, float(lease), auth, tls)
