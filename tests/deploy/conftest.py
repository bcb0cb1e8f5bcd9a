from contextlib import closing

import pytest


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
