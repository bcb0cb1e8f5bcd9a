from contextlib import closing

import pytest

from support.releases import ARCHIVES, Release

assert ARCHIVES, "tests/data/releases is empty, so these tests would all be skipped"


@pytest.fixture(scope="session", params=ARCHIVES)
def release(request, tmp_path_factory):
    with closing(Release(ARCHIVES[request.param], tmp_path_factory.mktemp(request.param))) as release:
        yield release


@pytest.fixture
def spawn_released(release, tmp_path):
    """Runs a function in a process that has the release's packages."""
    with release.processes(tmp_path) as spawn:
        yield spawn
