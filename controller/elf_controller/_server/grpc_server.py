"""The gRPC side: the controller's service, health checks and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from elf_controller._server.manager import JobManager
from elf_controller._server.security import TokenAuth, TokenInterceptor
from elf_controller._server.service import ControllerService
from elf_proto._address import Address
from elf_proto._errors import ControllerError
from elf_proto._limits import MAX_MESSAGE_BYTES
from elf_proto.elf_pb2 import DESCRIPTOR
from elf_proto.elf_pb2_grpc import add_ControllerServicer_to_server

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second controller would share the port in silence
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # Leases judge silence. If gRPC closed a silent connection first, a partition would pass for a death.
    ("grpc.keepalive_timeout_ms", 3_600_000),
    # Thousands of workers may call in the same instant.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]


@asynccontextmanager
async def serve_grpc(
    address: Address, manager: JobManager, auth: TokenAuth, tls: grpc.ServerCredentials | None
) -> AsyncIterator[Address]:
    """Serves on the running loop, and gives the address that it has bound."""
    server = grpc.aio.server(options=_OPTIONS, interceptors=[] if auth.is_open else [TokenInterceptor(auth)])
    add_ControllerServicer_to_server(ControllerService(manager), server)  # type: ignore[arg-type]
    service = DESCRIPTOR.services_by_name["Controller"].full_name
    checks = health.aio.HealthServicer()
    await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_secure_port(str(address), tls) if tls else server.add_insecure_port(str(address))
    except RuntimeError:
        raise ControllerError(
            f"cannot listen on {address}: the port is in use, or the address is not this host's"
        ) from None
    await server.start()
    try:
        yield address._replace(port=port)
    finally:
        await server.stop(None)
