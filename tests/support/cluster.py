"""Real Ray clusters that can reach nothing but themselves.

`python -m tests.support.cluster COMMAND...` runs a command where they may be started.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

# Without this file, a head asks the clouds' metadata addresses who hosts it.
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
shared_lifetime = ExitStack()


def is_isolated():
    return (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and (Path.home() / _BOOTSTRAP).exists()
        and os.environ.items() >= _VARIABLES.items()
    )


def run_isolated(command):
    """Run it in a network namespace that holds only loopback, with a home of its own."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*unshare, *with_loopback, "true"]).returncode:
        sys.exit("a test cluster needs Linux, `ip`, and the right to make a network namespace")
    # In /tmp, since Ray puts sockets there and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        (Path(home) / _BOOTSTRAP).write_text("provider: {type: local}\n")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
        environment |= _VARIABLES | {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "token"}
        # Dozens of processes import Ray, and one that is slow to start is given up for dead.
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{home}/bytecode"}
        return subprocess.run([*unshare, *with_loopback, *command], env=environment).returncode


class Cluster:
    """A head that does no work, and the nodes that are added to it."""

    def __init__(self):
        assert is_isolated(), "start Ray only through `python -m tests.support.cluster COMMAND`"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address, self.nodes = f"127.0.0.1:{self._port}", []

    def start(self):
        from ray import cluster_utils

        self._cluster = cluster_utils.Cluster()
        self.head = self.add_node(num_cpus=0, gcs_server_port=self._port, include_dashboard=False)

    def add_node(self, **options):
        self.nodes.append(self._cluster.add_node(object_store_memory=2**29, **options))
        return self.nodes[-1]

    def kill(self, node):
        """All of its processes at once, as a power cut would."""
        self.nodes.remove(node)
        processes = []
        for (started,) in node.all_processes.values():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(started.process.pid)
                processes += [process, *process.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.kill_all_processes(check_alive=False, wait=True)

    def stop(self):
        for node in self.nodes[::-1]:
            self.kill(node)


@contextmanager
def new_cluster():
    """It has an address, and nothing listens there until it is started."""
    cluster = Cluster()
    try:
        yield cluster
    finally:
        cluster.stop()


@cache
def shared_cluster():
    """One worker node, so that a server on it has as many workers as it would have alone."""
    cluster = shared_lifetime.enter_context(new_cluster())
    cluster.start()
    cluster.add_node()
    return cluster


if __name__ == "__main__":
    sys.exit(run_isolated(sys.argv[1:]))
