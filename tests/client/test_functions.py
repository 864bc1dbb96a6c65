"""What a function means through a real server: its state, where its work happens, and sweeps."""

import asyncio
import concurrent.futures
import math
import time
import types
import warnings

import numpy as np
import pytest

import joulewire as jw
from joulewire_tracer.numpy.capture.reuse import cache
from tests.support.models import SCENES, Decoder, Descent
from tests.support.servers import endless
from tests.support.tracing import assert_same
from tests.support.worlds import assert_same_world, check_scene

X, Y = np.linspace(0, 1, 12).reshape(4, 3), np.arange(4.0)


@pytest.mark.parametrize("scene", SCENES)
def test_methods_that_keep_state_run_unchanged(client, executor, scene):
    check_scene(SCENES[scene], lambda *call: client.run(*call, executor=executor).value, calls=3)


@pytest.mark.parametrize("codec", ["json", "npy"])
def test_state_in_other_codecs(server, codec):
    holder = types.SimpleNamespace(total=0)
    with server.client(codec=codec) as client:
        for _ in range(2):
            client.run(lambda x: setattr(holder, "total", holder.total + x), X)
    assert_same(holder.total, X * 2)


def test_the_results_of_a_run_can_be_written_as_state(client):
    state = client.run(lambda x: {"sum": x * 0, "count": x[0].astype(int)}, X).value

    def add(x):
        state["sum"][1:] += x[1:]
        state["count"] += 1

    for _ in range(2):
        client.run(add, X)
    assert_same(state, {"sum": X * [[0], [2], [2], [2]], "count": np.full(3, 2)})


def test_state_is_real_under_keep_and_is_not_a_result(client):
    model, before = Descent(), len(client.tensors())
    kept = client.run(lambda x, y: model.fit(x, y).w, X, Y, keep=True).value
    assert_same_world(model, Descent().fit(X, Y))
    assert_same(kept.numpy(), model.w)
    assert len(client.tensors()) == before + 1
    kept.delete()


def test_a_map_gives_each_call_the_state_of_the_last(client):
    decoder, local = Decoder(), Decoder()
    tokens = [np.array(each) for each in (3, 1, 4, 1, 5)]
    assert [each.value for each in client.map(decoder.step, tokens)] == list(
        map(local.step, tokens)
    )
    assert_same_world(decoder, local)


def test_threads_keep_their_own_state(client):
    def trained(rate):
        return client.run(Descent(rate).fit, X, Y).value

    rates = [0.1, 0.2, 0.3, 0.4] * 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for rate, model in zip(rates, pool.map(trained, rates), strict=True):
            assert_same_world(model, Descent(rate).fit(X, Y))


def test_a_profile_a_timeout_and_a_cancellation_change_nothing(server, client):
    model = Descent()

    def never_ending(x, y):
        model.fit(x, y)
        return endless(x[0, 0])

    async def cancelled():
        async with jw.AsyncClient(server.url, token=server.token) as other:
            task = asyncio.create_task(other.run(model.fit, X, Y))
            await asyncio.sleep(0)
            assert_same_world(model, Descent())  # no traced array shows while it waits
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    client.profile(model.fit, X, Y, timeout=60)
    with pytest.raises(jw.DeadlineError):
        client.run(never_ending, X, Y, timeout=1e-6)
    asyncio.run(cancelled())
    assert_same_world(model, Descent())


def test_a_result_or_a_coroutine_as_an_argument_names_the_remedy(client):
    with pytest.raises(jw.TraceError, match=r"`\.value`"):
        client.run(np.sin, client.run(np.sin, X))
    waiting = asyncio.sleep(0)
    with pytest.raises(jw.TraceError, match="await it"):
        client.run(np.sin, waiting)
    waiting.close()


def simulate(size, steps):
    u = np.zeros((size, size))
    u[size // 2, size // 2] = 1
    for _ in range(steps):
        u = (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)) / 4
    return u


@pytest.mark.filterwarnings("error::joulewire.JoulewireWarning")
def test_a_simulation_without_array_arguments_runs_on_the_server(client):
    result = client.run(simulate, 256, 40)
    assert_same(result.value, simulate(256, 40))
    assert result.report.work.flops >= 0.9 * 4 * 40 * 256**2
    assert not result.report.notes


def _busy(x):
    started, numbers = time.thread_time(), np.arange(5000.0)
    while time.thread_time() - started < 0.3:
        np.unique(np.sin(numbers))
    return x + 1


def test_work_in_the_client_is_warned_of_and_noted(client):
    with pytest.warns(jw.JoulewireWarning) as caught:
        result = client.run(_busy, X)
    assert [(each.message.code, each.filename) for each in caught] == [("client_work", __file__)]
    assert "the client computed for" in result.report.notes[0]
    with warnings.catch_warnings(action="error"):
        assert not client.run(lambda x: (time.sleep(0.1), x + 1)[1], X).report.notes


def _decay(u, rate, scale):
    u = jw.fori_loop(0, 3, lambda i, u: u - rate * u * math.exp(-rate), u)
    return u * scale / (1 + rate) + 0.25


def test_a_reused_trace_serves_every_kind_of_call(server, client, monkeypatch):
    traces, trace_call = [], cache.trace_call
    monkeypatch.setattr(
        cache, "trace_call", lambda *a, **k: traces.append(1) or trace_call(*a, **k)
    )
    weights, rate = np.ones((3, 200)), 0.0

    def layer(x):
        return x @ weights * rate

    for rate in (0.25, 0.75, 1.25):  # noqa: B007  the later ones run as a sweep
        weights[-1, -1] += 1
        inputs = [X + i for i in range(16)]
        assert_same([each.value for each in client.map(layer, inputs)], list(map(layer, inputs)))
        traces.clear()
        assert_same(client.run(layer, X).value, layer(X))
        assert not traces
    out = np.empty((4, 200))
    with client.scope():
        resident = client.put(X)
        for _ in range(12):
            traces.clear()
            assert_same(client.run(layer, resident, keep=True).value.numpy(), layer(X))
            assert_same(client.run(layer, X, out=out).value, layer(X))
    assert not traces

    async def run_async():
        async with jw.AsyncClient(server.url, token=server.token) as other:
            return await other.run(layer, X)

    assert_same(asyncio.run(run_async()).value, layer(X))
    assert not traces


def test_a_reused_trace_keeps_its_notes(client):
    namespace = {}
    exec("def f(x):\n for _ in range(20): x = x + 1\n return x", namespace)  # noqa: S102
    (notes,) = {client.run(namespace["f"], X).report.notes for _ in range(12)}
    assert "its source is missing" in notes[0]


def test_a_sweep_compiles_at_most_once_more(client):
    rates = [0.11, 0.12, 0.13, 1e-30, 7.5, 0.11, -0.5]
    results = [client.run(_decay, X.astype("f4"), rate, 3, executor="xla") for rate in rates]
    for rate, result in zip(rates, results, strict=True):
        assert_same(result.value, _decay(X.astype("f4"), rate, 3))
    assert [each.report.timing.compile_seconds > 0 for each in results][2:] == [False] * 5


def test_a_sweep_follows_branches_signs_and_numbers_that_part(client, executor):
    def function(x, a, b):
        return (x * a if a > 1 else np.copysign(x, a)) + x**b

    for a, b in [(2.0, 2.0), (3.0, 3.0), (3.0, 4.0), (0.0, 0.5), (-0.0, 0.5), (np.nan, 2.0)] * 2:
        assert_same(client.run(function, X, a, b, executor=executor).value, function(X, a, b))
