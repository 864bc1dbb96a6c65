import os
import shutil
import subprocess

import pytest
from hypothesis import settings

import joulewire
from tests.support import execution

joulewire._import_public_names()  # tests reach the tracer without going through them
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ray", action="store_true", help="put every server's workers on Ray")
    parser.addoption("--device", default="cpu", help="where the tests' own xla executor runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "ray: needs a Ray cluster; run by .ci/cluster")
    config.addinivalue_line("markers", "one_machine: left out when the workers are on Ray")
    execution.device = config.getoption("device")
    if config.getoption("ray"):
        from tests.support import cluster, servers

        if not cluster.is_isolated():
            raise pytest.UsageError("--ray needs a network namespace: use .ci/cluster")
        servers.default_cluster = cluster.shared_cluster
        config.add_cleanup(cluster.shared_lifetime.close)


def pytest_collection_modifyitems(config, items):
    unwanted = "one_machine" if config.getoption("ray") else "ray"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(unwanted)])
    items[:] = [item for item in items if not item.get_closest_marker(unwanted)]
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


@pytest.fixture(scope="session")
def trusting(tmp_path_factory):
    """A server with one worker, which gives uploaded models to onnxruntime."""
    from tests.support.servers import serving

    flags = "--trust-uploads", "--memory-bytes=1GiB"
    with serving(tmp_path_factory.mktemp("trusting"), *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture(params=["reference", "xla"])
def executor(request):
    return request.param


@pytest.fixture
def new_tensors(server):
    """Counts the resident tensors that the server has gained since the test began."""

    def count():
        return server.info()["load"]["resident_tensors"]

    before = count()
    return lambda: count() - before
