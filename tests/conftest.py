import shutil
import subprocess

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if (
        shutil.which("nvidia-smi")
        and not subprocess.run("nvidia-smi", capture_output=True).returncode
    ):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default limits, for the tests that leave it as they found it."""
    from tests.support.servers import serving

    with serving(tmp_path_factory.mktemp("server"), workers=2) as running:
        running.wait_for(workers=2)
        yield running


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture(params=["reference", "xla"])
def executor(request):
    return request.param
