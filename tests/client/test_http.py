"""What crosses the wire, and over which wires."""

import asyncio
import http.client
import socket
import ssl
import subprocess
import sys
import time
from importlib import metadata

import numpy as np
import pytest

import joulewire as jw
from joulewire_protocol import encode
from tests.support.arrays import assert_identical
from tests.support.proxies import HANG_UP, LOSE_REPLY, issue_certificate
from tests.support.servers import endless, serving

X = np.arange(100_000, dtype=np.float64)


def run_async(url, token, *arguments):
    async def main():
        async with jw.AsyncClient(url, token=token) as client:
            return await client.run(*arguments)

    return asyncio.run(main())


def test_a_graph_and_its_captured_arrays_are_sent_once(server, relay):
    url, seen = relay.url, relay.requests
    weights = np.random.default_rng(0).random((200, 200))

    def layer(x):
        return x @ weights

    def uploads(rows):
        seen.clear()
        x = np.ones((rows, 200))
        report = (result := client.run(layer, x, executor="xla")).report
        np.testing.assert_allclose(result.value, layer(x))
        return [len(each.body) // weights.nbytes for each in relay.sent("PUT")], report

    with jw.Client(f"{url}/prefix/", token=server.token) as client:
        sizes, first = uploads(1)
        assert sizes == [1]
        assert uploads(1)[0] == []
        assert uploads(2)[0] == [0]  # a new graph, but not new weights
        assert server.http.delete(f"/v1/programs/{first.program}").status_code == 204
        assert uploads(2)[0] == [0, 1]  # the server forgot both, and is sent both unasked
        weights += 1
        sizes, changed = uploads(2)
        assert sizes == [1]
        assert changed.timing.compile_seconds == 0  # weights are not in the executable


@pytest.mark.parametrize("bypassed", [False, True])
def test_the_environments_proxy_is_used(server, relay, monkeypatch, bypassed):
    url, seen = relay.url, relay.requests
    monkeypatch.setenv("http_proxy", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1" if bypassed else "")
    with server.client() as client:
        assert_identical(client.run("identity", X).value, X)
    assert_identical(run_async(server.url, server.token, "identity", X).value, X)
    assert len(seen) == (0 if bypassed else 4)


@pytest.mark.parametrize("proxied", [False, True])
def test_every_request_names_the_sdk(server, relay, monkeypatch, proxied):
    if proxied:
        relay.set_as_proxy(monkeypatch)
    url = server.url if proxied else relay.url
    with jw.Client(url, token=server.token) as client:
        client.run(np.negative, X)
    run_async(url, server.token, "identity", X)
    agents = [each.headers["User-Agent"] for each in relay.requests]
    assert agents == [f"joulewire/{metadata.version('joulewire')}"] * 4


def test_a_password_in_the_url_is_sent_and_never_shown(relay):
    relay.before = lambda _: HANG_UP
    url = relay.url.replace("//", "//user:secret@")
    with jw.Client(url) as client, pytest.raises(jw.ConnectError) as caught:
        client.info()
    assert relay.requests[0].headers["Authorization"] == "Basic dXNlcjpzZWNyZXQ="
    assert "secret" not in str(caught.value)


def test_an_upload_and_its_run_share_the_timeout(server, relay):
    relay.before = lambda request: time.sleep(0.3) if request.method == "PUT" else None
    with jw.Client(relay.url, token=server.token) as client:
        client.run(np.sin, X, timeout=60)
        upload, run = relay.requests
        assert float(upload.query["timeout"]) == 60
        assert 0 < float(run.query["timeout"]) <= 59.7
        client.run(np.cos, X)
        assert all("timeout" not in each.query for each in relay.requests[2:])
        relay.requests.clear()
        with pytest.raises(jw.DeadlineError):
            client.run(np.tan, X, timeout=0.2)
        assert not relay.sent("POST")


def test_a_first_call_behind_long_jobs_ends_at_its_timeout(server):
    async def main():
        async with jw.AsyncClient(server.url, token=server.token) as other:
            runs = [other.run(endless, np.array(1.0), executor="reference") for _ in range(2)]
            await other.run(endless, np.array(-1.0), executor="reference")
            tasks = [asyncio.create_task(run) for run in runs]
            await asyncio.to_thread(server.wait_for, busy=2)
            with pytest.raises(jw.DeadlineError):
                await asyncio.wait_for(other.run(lambda x: x * 13.5, X, timeout=0.5), 10)
            for task in tasks:
                task.cancel()

    asyncio.run(main())
    server.wait_for(busy=0, workers=2)


@pytest.mark.parametrize("call", ["put", "keep"])
def test_a_request_whose_reply_is_lost_makes_one_tensor(server, relay, call):
    before = server.info()["load"]["resident_tensors"]
    with jw.Client(relay.url, token=server.token) as client:
        client.run("identity", X)
        assert "Idempotency-Key" not in relay.sent("POST")[0].headers
        relay.requests.clear()
        relay.before = lambda _: LOSE_REPLY if len(relay.requests) == 1 else None
        for _ in range(2):
            tensor = client.put(X) if call == "put" else client.run("identity", X, keep=True).value
            assert_identical(tensor.numpy(), X)
            tensor.delete()
    lost, resent, other = (each.headers["Idempotency-Key"] for each in relay.sent("POST"))
    assert lost == resent != other
    assert server.info()["load"]["resident_tensors"] == before


def test_https(tmp_path, monkeypatch):
    pair, authority = issue_certificate(tmp_path)
    large = np.arange(2**21, dtype=np.float64)
    with serving(tmp_path, f"--ssl-certfile={pair}", "--max-body-bytes=20MB") as server:
        with server.client() as client, pytest.raises(jw.ConnectError, match="certificate"):
            client.info()
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        with server.client() as client:
            with pytest.raises(jw.LimitError, match="max_body_bytes"):
                client.run("identity", large, large)
            for _ in range(2):
                assert_identical(client.run(lambda x: x + 1, large).value, large + 1)
        assert_identical(run_async(server.url, server.token, "identity", X).value, X)


@pytest.mark.slow
def test_a_slow_reader_gets_a_whole_reply_over_https(tmp_path):
    pair, authority = issue_certificate(tmp_path)
    context = ssl.create_default_context(cafile=authority)
    body = encode([np.broadcast_to(np.float32(1), 2**23)], "ckhd")
    with serving(tmp_path, f"--ssl-certfile={pair}", "--stall-seconds=2") as server:
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        kind = {"content-type": "application/vnd.joulewire.ckhd"}
        connection.request("POST", "/v1/execute?program=identity", body, server.headers | kind)
        reply, size = connection.getresponse(), 0
        while piece := reply.read(2**20):
            size += len(piece)
            time.sleep(0.2)
        connection.close()
    assert size > 2**25


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_an_async_run_that_is_broken_off_frees_its_worker(server, how):
    async def main():
        async with jw.AsyncClient(server.url, token=server.token) as client:
            await (
                client.info()
            )  # so that the run is on a reused connection, and might be sent again
            run = asyncio.create_task(client.run(endless, np.array(1.0), executor="reference"))
            await asyncio.to_thread(server.wait_for, busy=1)
            if how == "cancel":
                run.cancel()
                assert_identical((await client.run("identity", X)).value, X)
            else:
                await client.aclose()
            with pytest.raises(asyncio.CancelledError if how == "cancel" else jw.ConnectError):
                await run
            await asyncio.to_thread(server.wait_for, busy=0, workers=2)

    asyncio.run(main())


def test_the_environment_names_the_server(server, monkeypatch):
    monkeypatch.setenv("JOULEWIRE_URL", server.url)
    monkeypatch.setenv("JOULEWIRE_TOKEN", server.token)
    with jw.Client() as client:
        assert client.info()["workers"]
    with jw.Client(token="other") as client, pytest.raises(jw.AuthenticationError, match="wrong"):
        client.put(np.zeros(2**23))


def test_no_server_is_a_clear_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with jw.Client(url) as client, pytest.raises(jw.ConnectError, match="joulewire serve"):
            client.run("identity", X)
        with pytest.raises(jw.ConnectError, match=url):
            run_async(url, None, "identity", X)
    with pytest.raises(jw.RequestError, match="write it like http://"):
        jw.Client("localhost:8470")


def test_importing_the_sdk_loads_no_server():
    heavy = ["jax", "fastapi", "scipy", "typer", "onnx", "matplotlib", "joulewire_service"]
    script = f"import sys, joulewire; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
