"""The controller's thread, on whose event loop the jobs, gRPC and HTTP all run."""

import asyncio
import threading
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, closing, suppress

from elf_controller._server.dashboard_viewers import Viewers
from elf_controller._server.grpc_server import serve_grpc
from elf_controller._server.manager import JobManager, Takeover
from elf_controller._server.settings import Settings
from elf_controller._server.storage import Storage
from elf_proto._log import get_logger

_START_STOP_SECONDS = 60
_SIGNAL_SECONDS = 0.2
_WIND_UP_SECONDS = 5


class Server:
    """It is serving once it has been constructed. Its public methods are for other threads than its own."""

    def __init__(self, settings: Settings, takeover: Takeover | None = None) -> None:
        self.address = ""
        self.http_address: str | None = None
        self._settings, self._takeover = settings, takeover
        self._viewers = Viewers()
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="elf-controller", daemon=True)
        self._thread.start()
        self._started.result(_START_STOP_SECONDS)

    def log_addresses(self) -> None:
        scheme = "https" if self._settings.tls else "http"
        dashboard = {"dashboard": f"{scheme}://{self.http_address}/"} if self.http_address else {}
        get_logger().info("listening", address=self.address, **dashboard)

    def error(self) -> BaseException | None:
        """Why it has stopped by itself, if it has."""
        return self._ended.exception() if self._ended.done() else None

    def show_run_error(self, message: str) -> None:
        """On the dashboard. No job's state tells of a script that fails before its start or after its finish."""
        self._viewers.run_error = message

    def wait(self) -> None:
        """Until it has stopped. Raises why, if it was not asked to."""
        # In slices, since a signal that lands on another thread does not wake this one.
        while not wait([self._ended], _SIGNAL_SECONDS).done:
            pass
        self._ended.result()

    def close(self) -> None:
        with suppress(RuntimeError):  # its loop has ended already
            self._loop.call_soon_threadsafe(self._manager.stop)
        self._thread.join(_START_STOP_SECONDS)

    def _run(self) -> None:
        try:
            # Not the loop that the program may have chosen: uvloop would bypass the limits on HTTP connections.
            with (
                closing(self._takeover.storage if self._takeover else Storage(self._settings.state)) as storage,
                asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner,
            ):
                runner.run(self._serve(storage))
        except Exception as error:
            (self._ended if self._started.done() else self._started).set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, storage: Storage) -> None:
        settings, tls = self._settings, self._settings.tls
        if settings.http:  # aiohttp is slow to import, so only if it is needed, and before any lease runs
            from elf_controller._server.http_server import serve_http
        self._loop, self._manager = asyncio.get_running_loop(), JobManager(storage, settings.lease, self._takeover)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_wind_up)
            if settings.http:
                http = serve_http(settings.http, self._manager, self._viewers, settings.auth, tls.http if tls else None)
                self.http_address = str(await stack.enter_async_context(http))
            grpc = serve_grpc(settings.listen, self._manager, settings.auth, tls.grpc if tls else None)
            self.address = str(await stack.enter_async_context(grpc))
            self._started.set_result(None)
            await self._manager.run()


async def _wind_up() -> None:
    """Calls outlive their server a little, and gRPC prints a traceback for each that the loop's end cancels."""
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=_WIND_UP_SECONDS)
