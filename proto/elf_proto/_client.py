"""A connection to the controller, with the token and TLS settings of the environment."""

import os
from pathlib import Path

import grpc

from elf_proto._address import Address
from elf_proto._errors import ControllerError, UsageError
from elf_proto._paths import expand_home
from elf_proto.elf_pb2_grpc import ControllerStub

TOKEN_HEADER = "authorization"
NOTICE_SECONDS = 30  # in which the pings below find that a controller is gone

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # One connection for each client, so that workers in one process share neither fate nor back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Pings find a controller whose host has vanished without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # the name for that in newer versions
    ("grpc.http2.max_pings_without_data", 0),
    # No pings are sent between calls. So an unused connection is dropped, before its controller can be replaced.
    ("grpc.client_idle_timeout_ms", 5000),
    ("grpc.max_receive_message_length", -1),
]


def token() -> str:
    """`ELF_TOKEN`, without the line end that a file or a Secret tends to add. Empty if there is none."""
    value = os.environ.get("ELF_TOKEN", "").strip()
    if not (value.isascii() and value.isprintable()):
        raise UsageError("ELF_TOKEN may hold printable ASCII characters only")
    return value


def prepare_grpc() -> None:
    """Call before gRPC starts, which is when it reads these."""
    # Forked loader processes never use gRPC, and its fork handlers are unsafe beside a running stream.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class Client:
    """Pass `metadata` with every call on `stub`."""

    def __init__(self, address: str) -> None:
        self.address = Address.parse(address)
        self.metadata = ((TOKEN_HEADER, f"Bearer {secret}"),) if (secret := token()) else ()
        prepare_grpc()
        self._tls = False
        target = f"dns:///{self.address}"
        if authority := os.environ.get("ELF_TLS_CA"):
            try:
                credentials = grpc.ssl_channel_credentials(Path(expand_home(authority)).read_bytes())
            except OSError as error:
                raise UsageError(f"cannot read ELF_TLS_CA: {error}") from None
            self._channel, self._tls = grpc.secure_channel(target, credentials, _OPTIONS), True
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self.stub = ControllerStub(self._channel)

    def explain(self, error: grpc.RpcError) -> ControllerError:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            details = error.details() or ""
            if "refused" in details:
                details = "the connection was refused"
            elif self._tls:
                details = f"over TLS, since ELF_TLS_CA is set: {details}"
            elif "failed to connect" in details:
                details += "; if it uses TLS, set ELF_TLS_CA"
            return ControllerError(f"no controller answers at {self.address} ({details})")
        return ControllerError(error.details() or error.code().name)

    def close(self) -> None:
        self._channel.close()
