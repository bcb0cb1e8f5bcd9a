"""The token and TLS."""

import ssl
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from elf_controller import create_controller
from elf_controller._cli.client import AdminClient
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError, UsageError
from support.operating import SECONDS, Background, FakeWorker, certificate, elf, fetch

TOKEN = "s3cret-of-this-test"
METHODS = [f"/elf.v1.Controller/{method.name}" for method in pb.DESCRIPTOR.services_by_name["Controller"].methods]


@pytest.fixture
def guarded(monkeypatch):
    monkeypatch.setenv("ELF_TOKEN", f"{TOKEN}\n")  # as read from a file
    with create_controller(http="127.0.0.1:0", lease=600) as controller:
        yield controller


@pytest.mark.parametrize("offered", [None, "Bearer wrong", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer"])
def test_every_rpc_and_all_job_data_need_the_token(guarded, offered):
    headers = {"authorization": offered} if offered else {}
    with grpc.insecure_channel(guarded.address) as channel:
        for method in [*METHODS, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(method)(b"", metadata=tuple(headers.items()), timeout=SECONDS)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert "ELF_TOKEN" in refusal.value.details() and TOKEN[:-1] not in refusal.value.details()
    for path in ("data", "metrics"):
        status, text = fetch(f"http://{guarded.http_address}/{path}", **headers)
        assert status == 401 and "ELF_TOKEN" in text


def test_the_token_lets_in_and_the_page_itself_tells_nothing(guarded):
    with FakeWorker(guarded.address, "w", "private-job") as worker:
        worker.wait_for_rank()
        for path in ("data", "metrics"):
            assert "private-job" in fetch(f"http://{guarded.http_address}/{path}", Authorization=f"Bearer {TOKEN}")[1]
        status, page = fetch(f"http://{guarded.http_address}/")
    assert status == 200 and "private-job" not in page


def test_a_health_probe_needs_no_token(guarded):
    with grpc.insecure_channel(guarded.address) as channel:
        for service in ("", "elf.v1.Controller"):
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=SECONDS)
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_the_service():
    with create_controller() as controller, grpc.insecure_channel(controller.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "elf.v1.Controller" in database.get_services()
        assert len(database.FindFileContainingSymbol("elf.v1.Controller").service[0].method) == len(METHODS)


def test_a_wrong_token_starts_no_worker(guarded):
    result = elf("run", "--controller", guarded.address, __file__, ELF_TOKEN="other")
    assert (result.returncode, result.stderr) == (
        1,
        "elf: the token is wrong: ELF_TOKEN differs from the controller's\n",
    )


def test_the_token_is_in_no_log_and_no_command_line(tmp_path):
    (tmp_path / "idle.py").write_text("import time; time.sleep(100)")
    env = {"ELF_TOKEN": TOKEN, "ELF_LOG_LEVEL": "debug"}
    with Background("run", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", tmp_path / "idle.py", env=env) as run:
        [url], [pid] = run.expect(r"dashboard=(\S+)"), run.expect(r"pid=(\d+)")
        assert fetch(f"{url}data?token={TOKEN}")[0] == 401
        assert TOKEN in Path(f"/proc/{pid}/environ").read_text()
        assert TOKEN not in Path(f"/proc/{pid}/cmdline").read_text()
        run.process.terminate()
        run.wait()
    assert "with the same ELF_TOKEN" in run.output and TOKEN not in run.output


def test_without_a_token_job_data_goes_to_localhost_only():
    with create_controller(http="127.0.0.1:0") as controller:
        url = f"http://{controller.http_address}/data"
        assert [fetch(url, Host=host)[0] for host in ("localhost:1", "[::1]:1", "site.example")] == [200, 200, 403]


def test_tls(tmp_path, monkeypatch):
    (cert, key), (other, _) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key]
    with Background("controller", *flags) as controller:
        address, [url] = controller.address(), controller.expect(r"dashboard=(https://\S+)")
        for authority in ("", other):
            monkeypatch.setenv("ELF_TLS_CA", str(authority))
            with closing(AdminClient(address)) as client, pytest.raises(ControllerError, match="ELF_TLS_CA"):
                client.jobs("")
        with pytest.raises(OSError):
            fetch(url.replace("https", "http"))
        monkeypatch.setenv("ELF_TLS_CA", str(cert))
        with FakeWorker(address, "w", "over-tls") as worker:
            worker.finish()
        assert "over-tls" in fetch(f"{url}metrics", ssl.create_default_context(cafile=cert))[1]
    assert "Traceback" not in controller.output


def test_bad_tls_files_are_named(tmp_path):
    (cert, key), (_, other) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    cases = [
        (cert, None, "both"),
        (cert, other, "other.key"),
        (key, cert, "PEM"),
        (cert, tmp_path / "gone", "gone"),
    ]
    for tls_cert, tls_key, named in cases:
        with pytest.raises(UsageError, match=named):
            create_controller(tls_cert=tls_cert, tls_key=tls_key)
