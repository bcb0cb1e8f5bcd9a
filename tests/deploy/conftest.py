from contextlib import closing

import pytest

from elf_controller._server.kubernetes.api import Api


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    from control_plane import ControlPlane

    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def namespace(plane, tmp_path, monkeypatch):
    from namespace import Namespace

    namespace = Namespace(plane, tmp_path, monkeypatch)
    with closing(namespace.kubelet):
        yield namespace


@pytest.fixture
def api(plane, namespace, monkeypatch):
    """With the chart's permissions. Its Pods are created and never run."""
    from namespace import HELD

    namespace.helm("elf", "elf-controller", podSpec=HELD)
    plane.write_account(namespace.folder, namespace.name, "elf")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", plane.address[0])
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.address[1]))
    return Api(namespace.folder)
