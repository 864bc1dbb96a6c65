"""Starts contenders on loopback, each peer in an environment of its own."""

import json
import os
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import joulewire as jw
from benchmarks.contenders import triton
from tests.support.release import install_release

ROOT = Path(__file__).parents[1]
PEERS = {
    "plain": ["fastapi", "uvicorn[standard]", "httpx", "numpy"],
    "flight": ["pyarrow", "numpy"],
    "triton": ["nvidia-pytriton"],
}


@cache
def python_of(module):
    if module == "released":
        (folder := ROOT / ".tools/peers/released").mkdir(parents=True, exist_ok=True)
        return install_release(folder)
    if module not in PEERS:
        return sys.executable
    uv, folder = ROOT / ".tools/bin/uv", ROOT / ".tools/peers" / module
    base = _python_for_triton() if module == "triton" else sys.executable
    subprocess.run([uv, "venv", "-q", "--allow-existing", "-p", base, folder], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", folder, *PEERS[module]], check=True)
    return folder / "bin/python"


def _python_for_triton():
    """This Python if Triton runs on it, or else one that is found or installed as CI's are."""
    if sysconfig.get_python_version() in triton.PYTHONS:
        return sys.executable
    script = f"source .ci/pythons.sh && python_of {triton.PYTHONS[0]}"
    return subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).strip()


class Contender:
    def __init__(self, module, stack):
        self._module, self._stack = module, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.token = secrets.token_hex()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        log = stack.enter_context((self.folder / "log").open("w"))
        self.server = self._spawn("serve", stdout=log, stderr=log)
        while not self._listening():
            if self.server.poll() is not None:
                sys.exit(f"{module} did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.1)

    def sdk(self):
        return jw.Client(f"http://127.0.0.1:{self.port}", token=self.token)

    def driver(self, role="client"):
        return Driver(self._spawn(role, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    def _listening(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def _spawn(self, role, **streams):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("JOULEWIRE_")}
        environment |= {"JOULEWIRE_TOKEN": self.token, "no_proxy": "*"}
        environment |= dict.fromkeys(["JOULEWIRE_DATA_DIR", "TMPDIR"], str(self.folder))
        command = [python_of(self._module), "-m", "benchmarks.contenders", self._module, role]
        process = subprocess.Popen([*command, str(self.port)], cwd=ROOT, env=environment, **streams)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process


class Driver:
    """A client in a process of its own."""

    def __init__(self, process):
        self.process = process

    def start(self, elements, calls):
        self.process.stdin.write(b"%d %d\n" % (elements, calls))
        self.process.stdin.flush()

    def finish(self):
        return json.loads(self.process.stdout.readline() or sys.exit("a client failed"))

    def measure(self, elements, calls):
        self.start(elements, calls)
        return self.finish()


@contextmanager
def running(*modules):
    with ExitStack() as stack:
        contenders = [Contender(module, stack) for module in modules]
        for module, contender in zip(modules, contenders, strict=True):
            if module in ("ours", "released"):
                with contender.sdk() as client:
                    _settle(client)
        yield contenders


def _settle(client):
    """Wait until no more workers arrive, since starting one would disturb the timings."""
    count = 0
    while count != (count := len(client.info()["workers"])):
        time.sleep(4)
