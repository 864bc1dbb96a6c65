"""Calls whose graph breaks, against a real server."""

import asyncio
import os
import signal
import threading
import types

import numpy as np
import pytest
import scipy.optimize
import scipy.signal

import joulewire as jw
from joulewire_protocol.totals import total_report
from tests.support.servers import endless, wait_until
from tests.support.tracing import assert_same

LARGE = np.linspace(-1, 2, 6000)  # too large to travel with each reply


@pytest.fixture(autouse=True)
def nothing_is_left_behind(client):
    before = {each.id for each in client.tensors()}
    yield
    wait_until(lambda: {each.id for each in client.tensors()} <= before, 10)


def relax(u, trips=5):
    history = np.zeros(trips)
    for k in range(trips):
        new = (np.roll(u, 1) + u + np.roll(u, -1)) / 3
        history[k] = np.abs(new - u).max()
        u = new
        print(f"trip {k}: {history[k]:.6f}")
    return u, history


def _fitted(x):
    best = scipy.optimize.minimize_scalar(lambda c: ((x - c) ** 2).mean(), (0, 1), tol=1e-3).x
    return x - round(best, 3)


def _guarded(x):
    try:
        return np.linalg.inv(x[:4].reshape(2, 2) * 0)
    except np.linalg.LinAlgError:
        return x[:2]


@pytest.mark.filterwarnings("ignore::joulewire.JoulewireWarning")
@pytest.mark.parametrize(
    "function",
    [
        relax,
        _fitted,
        _guarded,
        lambda x: (x[x > 1] * 2, np.nonzero(x.reshape(60, -1) < 0), x[: int(x.sum() / 100)]),
        lambda x: np.unique(np.round(x * 2), return_counts=True),
        lambda x: scipy.signal.lfilter([1.0], [1, -0.5], x * 2) + x,
        lambda x: (["low", "high"][int(x.mean() > 0)], {float(x.max()): 1}, x.cumsum()),
        lambda x: np.linalg.eigvals(np.diag(np.exp(x[:3]))).real.sum() + x,
    ],
)
def test_what_python_needs_is_fetched(client, executor, function, capsys):
    result = client.run(function, LARGE, executor=executor)
    printed = capsys.readouterr().out
    assert_same(result.value, function(LARGE))
    assert printed == capsys.readouterr().out
    assert result.report.segments > 1
    assert any(note.startswith("test_segments.py:") for note in result.report.notes)


def test_a_break_is_one_request_and_large_state_stays(relay, client):
    with jw.Client(relay.url, token=client.token) as relayed:
        relayed.run(relax, LARGE, 15)
        relay.requests.clear()
        report = relayed.run(relax, LARGE, 15).report
    assert len(relay.sent("POST")) == report.segments == 16
    assert len(relay.requests) == 17  # and one to delete what was left
    assert report.work.payload_bytes < 2.1 * LARGE.nbytes  # there and back


def test_a_hundred_breaks_compile_three_times_at_most(server, client):
    before = server.metric('compile_cache_total{result="miss"}')
    with pytest.warns(jw.JoulewireWarning) as caught:
        result = client.run(relax, LARGE[1:], 100, executor="xla")
    assert "many_segments" in [each.message.code for each in caught]
    assert 0 < server.metric('compile_cache_total{result="miss"}') - before <= 3
    assert_same(result.value, relax(LARGE[1:], 100))
    assert result.report.executor == "xla"


def test_the_report_sums_its_segments(client):
    first, second = (client.run(np.sin, x).report for x in (LARGE, LARGE[1:]))
    guessed = second.model_copy(
        update={
            "energy": second.energy.model_copy(update={"method": "unavailable", "joules": None})
        }
    )
    total = total_report([first, second])
    assert total.energy.joules == first.energy.joules + second.energy.joules
    assert total.energy.high_joules == first.energy.high_joules + second.energy.high_joules
    assert total.work.flops == first.work.flops + second.work.flops
    assert "segments  2" in str(total)
    unknown = total_report([first, guessed]).energy
    assert (unknown.method, unknown.joules) == ("unavailable", None)


def test_options_hold_for_a_call_that_breaks(server, client):
    def function(x):
        x *= 2
        return x + int(x.max()) if f"{x.min()}" else x

    expected = function(doubled := LARGE.copy())
    resident, out = client.put(LARGE), np.empty_like(LARGE)
    kept = client.run(function, resident, keep=True, verify=True)
    assert kept.report.verification.passed
    assert_same((kept.value.numpy(), resident.numpy()), (expected, doubled))
    for each in (resident, kept.value):
        each.delete()
    with server.client(codec="json") as other:
        other.run(function, given := LARGE.copy(), out=out)
    assert_same((out, given), (expected, doubled))


def _then(ending):
    def function(model, x):
        x += 1
        model.w = np.sin(x)
        print(model.w.max(), x.sum())
        return ending(x)

    return function


def _interrupted(x):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)  # a background job ignores SIGINT
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    print(endless(x[0]))


def _asserting(x):
    assert x.max() < 0


def _swallowing(x):
    first = x[int(x.sum())]
    try:
        print(first)
    except Exception:
        return x


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (_asserting, AssertionError),
        (_swallowing, IndexError),
        (_interrupted, KeyboardInterrupt),
        (lambda x: print(endless(x[0])), jw.DeadlineError),
    ],
)
def test_a_failure_after_a_break_changes_nothing(client, ending, error):
    model, x = types.SimpleNamespace(w=None), LARGE.copy()
    with pytest.raises(error):
        client.run(_then(ending), model, x, timeout=3 if error is jw.DeadlineError else 120)
    assert model.w is None
    assert_same(x, LARGE)


def test_map_and_an_async_client_break_too(server, client):
    inputs = [LARGE * k for k in range(3)]
    expected = [relax(each) for each in inputs]
    assert_same([each.value for each in client.map(relax, inputs)], expected)
    order = []

    def noting(name, x):
        for _ in range(3):
            order.append((name, f"{(x := np.sin(x)).sum()}"))

    async def main():
        async with jw.AsyncClient(server.url, token=server.token) as other:
            await asyncio.gather(*(other.run(noting, name, LARGE) for name in "ab"))
            task = asyncio.create_task(
                other.run(_then(lambda x: print(endless(x[0]))), model, LARGE.copy())
            )
            await asyncio.sleep(0.5)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return [each.value async for each in other.map(relax, inputs)]

    model = types.SimpleNamespace(w=None)
    assert_same(asyncio.run(main()), expected)
    assert "".join(name for name, _ in order) not in ("aaabbb", "bbbaaa")  # the loop was free
    assert model.w is None


def test_what_cannot_wait_for_values_refuses_them(client):
    for call in (jw.trace, client.profile):
        with pytest.raises(jw.TraceError, match="depends on the input's values"):
            call(lambda x: x[x > 0], LARGE)


def test_a_moving_slice_compiles_once_more(client):
    reports = [
        client.run(lambda x, k: np.cos(x[k : k + 7]), LARGE, k, executor="xla").report
        for k in range(5)
    ]
    assert [each.timing.compile_seconds > 0 for each in reports[2:]] == [False] * 3
    assert_same(
        client.run(lambda x, k: np.cos(x[k : k + 7]), LARGE, 99, executor="xla").value,
        np.cos(LARGE[99:106]),
    )
