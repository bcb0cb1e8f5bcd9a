"""The HTTP server: its answers, its limits, and that no client of it holds up a job."""

import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from elf_controller import create_controller
from elf_controller._server import http_server
from elf_proto._address import Address
from support.operating import SECONDS, FakeWorker, certificate, fetch, until

TEXT = "text/plain; charset=utf-8"
TOKEN = "s3cret-of-this-test"


@pytest.fixture
def controller():
    with create_controller(http="127.0.0.1:0", lease=600) as controller:
        yield controller


def connect(controller):
    return socket.create_connection(Address.parse(controller.http_address), SECONDS)


def ask(controller, path, method="GET", **headers):
    with closing(HTTPConnection(controller.http_address, timeout=SECONDS)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.read()
    return response


def exchange(controller, request):
    """All that the server sends before it closes the connection."""
    with connect(controller) as connection, connection.makefile("rb") as answer:
        connection.sendall(request)
        return answer.read()


@pytest.mark.parametrize(
    ("path", "status", "content_type"),
    [
        ("/", 200, "text/html; charset=utf-8"),
        ("/data?job=absent", 200, "application/json"),
        ("/metrics", 200, "text/plain; version=0.0.4; charset=utf-8"),
        ("/data/", 404, TEXT),
        ("/a/b%0Ac", 404, TEXT),
    ],
)
def test_every_answer_has_its_type_and_the_safety_headers(controller, path, status, content_type):
    response = ask(controller, path, Cookie="x" * 20_000)
    headers = dict(response.headers)
    assert headers["Content-Security-Policy"].startswith("default-src 'none'; ")
    assert (response.status, headers["Content-Type"], headers["Server"]) == (status, content_type, "elf")
    assert (headers["X-Content-Type-Options"], headers["Cache-Control"]) == ("nosniff", "no-store")
    assert response.will_close  # or its next request could run into the connection's deadline


@pytest.mark.parametrize("method", ["HEAD", "POST"])
def test_there_is_only_get(controller, method):
    assert [ask(controller, path, method).status for path in ("/", "/data", "/other")] == [501] * 3


def test_a_token_that_is_no_text_is_a_wrong_one(monkeypatch):
    monkeypatch.setenv("ELF_TOKEN", TOKEN)
    with create_controller(http="127.0.0.1:0") as controller:
        response = ask(controller, "/data", Authorization=b"Bearer \xff")
    assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_no_request_is_logged_however_malformed(controller, capfd, caplog):
    caplog.set_level("DEBUG")
    for line in ("GET /data?{} HTTP/1.0", "GET /data?{} and more HTTP/1.0", "{}"):
        assert exchange(controller, line.format(TOKEN).encode() + b"\r\n\r\n")
    controller.stop()
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with create_controller(http="[::1]:0") as controller:
        assert fetch(f"http://{controller.http_address}/data")[0] == 200


@pytest.fixture(params=["http", "https"])
def tls(request, tmp_path):
    """Options for the controller, and a context for its clients. The limits hold before a handshake too."""
    if request.param == "http":
        return {}, None
    cert, key = certificate(tmp_path, "ours")
    return {"tls_cert": cert, "tls_key": key}, ssl.create_default_context(cafile=cert)


def test_idle_http_connections_are_limited(monkeypatch, tls):
    options, context = tls
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 2)
    with create_controller(http="127.0.0.1:0", **options) as controller, ExitStack() as stack:
        first, _, third = [stack.enter_context(connect(controller)) for _ in range(3)]
        assert third.recv(1) == b""
        if context:
            first = stack.enter_context(context.wrap_socket(first, server_hostname="127.0.0.1"))
        first.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert first.recv(12) == b"HTTP/1.0 200"


def test_a_connection_that_has_ended_frees_its_place(monkeypatch, controller):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(http_server, "_CONNECTION_SECONDS", 2 * SECONDS)

    def is_served():
        with suppress(ConnectionError):
            return ask(controller, "/data").status == 200

    for _ in range(5):
        until(is_served)


def test_an_http_request_that_never_ends_is_cut_off(monkeypatch, tls):
    monkeypatch.setattr(http_server, "_CONNECTION_SECONDS", 0.1)
    with create_controller(http="127.0.0.1:0", **tls[0]) as controller, connect(controller) as connection:
        assert connection.recv(1) == b""


def test_stopping_closes_open_connections_and_prints_nothing(monkeypatch, tls, capfd, caplog):
    monkeypatch.setattr(http_server, "_CONNECTION_SECONDS", 2 * SECONDS)
    options, context = tls
    with create_controller(http="127.0.0.1:0", **options) as controller, connect(controller) as idle:
        assert fetch(f"{'https' if context else 'http'}://{controller.http_address}/", context)[0] == 200
        controller.stop()
        assert idle.recv(1) == b""
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_a_scrape_that_takes_long_holds_up_no_job(controller, monkeypatch):
    rendering, job_finished = threading.Event(), threading.Event()

    def render(_snapshot):
        rendering.set()
        job_finished.wait(2 * SECONDS)
        return b"at last"

    monkeypatch.setattr(http_server, "generate_latest", render)
    monkeypatch.setattr(http_server, "_CONNECTION_SECONDS", 2 * SECONDS)
    with ThreadPoolExecutor() as pool:
        scrape = pool.submit(fetch, f"http://{controller.http_address}/metrics")
        assert rendering.wait(SECONDS)
        with FakeWorker(controller.address, "w") as worker:
            worker.finish()
        job_finished.set()
        assert scrape.result(SECONDS) == (200, "at last")


def test_a_controller_without_http_does_not_import_aiohttp():
    script = """if True:
        import sys, elf_controller._cli
        elf_controller.create_controller().stop()
        assert "aiohttp" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=SECONDS)
