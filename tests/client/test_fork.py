"""A client that has been used keeps working on both sides of a fork, on every transport."""

import subprocess
import sys

import pytest

from tests.support.proxies import issue_certificate, relaying
from tests.support.servers import clean_environment, serving

# In a process of its own, since the test process has JAX's threads.
PRELUDE = """
import asyncio, os, signal, sys, traceback
import numpy as np
import joulewire as jw

kind, url, token = sys.argv[1:]
client = (jw.AsyncClient if kind == "async" else jw.Client)(url, token=token)
wait = asyncio.run if kind == "async" else lambda value: value

def echo(first, count):
    for number in range(first, first + count):
        x = np.full(20_000 if number % 2 else 3, number)
        assert (wait(client.run("identity", x)).value == x).all(), "another process's answer"
        assert wait(client.run(lambda x: x[0] + first, np.arange(3))).value == first

def fork(child):
    if pid := os.fork():
        return pid
    signal.alarm(100)
    try:
        child()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def join(pid):
    assert os.waitpid(pid, 0)[1] == 0

def close():
    wait(client.aclose() if kind == "async" else client.close())
"""
SHARING = """
echo(0, 2)
children = [fork(lambda: echo(1000 * n, 15)) for n in (1, 2, 3)]
echo(0, 15)
for pid in children:
    join(pid)
join(fork(close))
echo(0, 2)
"""
MAPPING = """
def child():
    try:
        next(results)
    except jw.RequestError as error:
        assert "before a fork" in str(error)
    else:
        raise AssertionError("it went on")
    assert [int(each.value) for each in client.map("identity", np.arange(5))] == [0, 1, 2, 3, 4]

results = client.map("identity", np.arange(8), keep=True)
tensors = [next(results).value]
join(fork(child))
tensors += [each.value for each in results]
assert [int(each.numpy()) for each in tensors] == list(range(8))
for each in tensors:
    each.delete()
"""


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    pair, authority = issue_certificate(folder)
    with serving(folder, f"--ssl-certfile={pair}") as running:
        yield running, authority


def run_script(script, kind, url, token):
    command = [sys.executable, "-c", PRELUDE + script, kind, url, token]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("kind", ["blocking", "async"])
@pytest.mark.parametrize("route", ["direct", "proxied"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_each_process_gets_its_own_answers(request, monkeypatch, scheme, route, kind):
    if scheme == "https":
        server, authority = request.getfixturevalue("tls_server")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    else:
        server = request.getfixturevalue("server")
    with relaying(server) as relay:
        if route == "proxied":
            relay.set_as_proxy(monkeypatch)
        run_script(SHARING, kind, server.url, server.token)
    assert bool(relay.requests) == (route == "proxied")
    if (scheme, route) == ("https", "proxied"):
        assert len(relay.sent("CONNECT")) == 4  # so no child closed the parent's connection


def test_a_map_stays_with_the_parent(server):
    run_script(MAPPING, "blocking", server.url, server.token)
