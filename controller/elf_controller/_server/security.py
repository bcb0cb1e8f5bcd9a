"""Who may talk to the controller: its token, its TLS identity, and where it may listen without a token."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

from elf_proto._address import Address
from elf_proto._client import TOKEN_HEADER, token
from elf_proto._errors import UsageError

# A kubelet's probe cannot carry a token, and learns only that the controller is up.
_OPEN_METHODS = {"/grpc.health.v1.Health/Check"}


class TokenAuth:
    """Holds the digest of `ELF_TOKEN`: comparing digests does not give away the token's length."""

    def __init__(self) -> None:
        self._digest = _digest(secret) if (secret := token()) else None

    @property
    def is_open(self) -> bool:
        return self._digest is None

    def check_exposure(self, address: Address, insecure: bool) -> None:
        if self.is_open and not (address.is_loopback or insecure):
            raise UsageError(
                f"{address} is open to other hosts: set ELF_TOKEN, "
                "or allow anyone in with --insecure (insecure=True in Python)"
            )

    def rejection(self, authorization: str) -> str | None:
        """Why a request with this header is turned away, if it is."""
        scheme, _, offered = authorization.partition(" ")
        if self._digest is None:
            return None
        if scheme.lower() != "bearer":
            return "the controller needs a token: set ELF_TOKEN to the same value as it has"
        if not hmac.compare_digest(_digest(offered.strip()), self._digest):
            return "the token is wrong: ELF_TOKEN differs from the controller's"
        return None


def _digest(secret: str) -> bytes:
    """An HTTP header's bytes that are not UTF-8 come as surrogates."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).digest()


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, auth: TokenAuth) -> None:
        self._auth = auth

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        rejection = self._auth.rejection(str(dict(details.invocation_metadata).get(TOKEN_HEADER, "")))
        if rejection is None or details.method in _OPEN_METHODS:
            return await continuation(details)

        async def refuse(_requests: object, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, rejection)

        # A streaming handler suits every kind of call, and answers without reading a request.
        return grpc.stream_stream_rpc_method_handler(refuse)


class Tls:
    """One certificate and key, for gRPC and for HTTP."""

    def __init__(self, cert: str | PathLike[str] | None, key: str | PathLike[str] | None) -> None:
        if cert is None or key is None:
            raise UsageError("TLS needs both a certificate and its key (--tls-cert and --tls-key)")
        self.http = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            self.grpc = grpc.ssl_server_credentials([(Path(key).read_bytes(), Path(cert).read_bytes())])
            self.http.load_cert_chain(cert, key, password="")
        except ssl.SSLError as error:
            raise UsageError(f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}") from None
        except OSError as error:
            raise UsageError(f"cannot read the TLS certificate or key: {error}") from None
