"""Jobs that outlive their client, and the accounts, through the SDK."""

import asyncio
import collections
import copy
import dataclasses
import datetime
import json
import re
import signal
import subprocess
import sys
import threading
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import TensorProto, helper

import joulewire as jw
from joulewire import _jobs
from joulewire_protocol.options import MEMO_HEADER
from joulewire_protocol.totals import total_report
from tests.support.proxies import HANG_UP, LOSE_REPLY
from tests.support.servers import endless, serving, wait_until
from tests.support.teams import member

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "low high")
NOW = {"executor": "reference"}
READER = """
import json, sys
import joulewire as jw
with jw.Client(sys.argv[1], token=sys.argv[2]) as client:
    for job_id in sys.argv[3:]:
        try:
            print(json.dumps(repr(client.job(job_id).result().value)))
        except IndexError as error:
            print(json.dumps(str(error)))
"""


def nested(x):
    return {"pair": Pair(x.min(), x.max()), (1, "k"): [x + 1, None, "é\n", 2**70, np.int8(3)]}


def pick(x, index):
    return x[index]


def negating_model():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    return jw.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))


@contextmanager
def new_user(server, **limits):
    with member(server, f"user-{uuid.uuid4().hex[:8]}", **limits) as added:
        yield added.name, added.client


@pytest.fixture
def client(server):
    """A user of its own, whose results go with it."""
    with new_user(server) as (_, connected):
        yield connected


def submit_over_http(server, client, query, body, memo=b""):
    headers = {"authorization": f"Bearer {client.token}", "content-type": "application/json"}
    headers |= {MEMO_HEADER: str(len(memo))} if memo else {}
    content = json.dumps(body).encode() + memo
    reply = server.http.post(
        f"/v1/jobs?executor=reference&{query}", content=content, headers=headers
    )
    return client.job(reply.json()["id"])


def test_another_process_gets_what_run_gives(client):
    client.register("submitted-by-name", jw.trace(nested, X))
    calls = [
        (nested, X),
        (
            lambda x: (
                x.sum(),
                float(x.sum()),
                int(x[1, 1]) + 1,
                x.sum() > 1,
                x[0, :1].reshape(()),
            ),
            X,
        ),
        (lambda x: x, X),
        (lambda x: (x,), X),
        (lambda x: None, X),
        (lambda x: (X, np.ones(2), x), X),
        (lambda x: np.linalg.slogdet(x @ x.T), X),
        (lambda x: [x[0, 0] + step for step in range(20)], X),
        (lambda given: given["a"] * given["k"], {"a": X, "k": 2}),
        (jw.trace(nested, X), X),
        ("submitted-by-name", X),
        ("identity", X),
        (negating_model(), {"x": X}),
    ]
    ids = [client.submit(*call, **NOW).id for call in calls]
    expected = [repr(client.run(*call, **NOW).value) for call in calls]
    ids.append(client.submit(pick, X, np.array(7), **NOW).id)
    with pytest.raises(IndexError, match=r"test_jobs\.py:\d+") as raised:
        client.run(pick, X, np.array(7), **NOW)
    client.unregister("submitted-by-name")
    command = [sys.executable, "-c", READER, client.url, client.token, *ids]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert list(map(json.loads, printed.splitlines())) == [*expected, str(raised.value)]
    assert expected[0] == repr(nested(X))


def test_a_job_from_start_to_end(client):
    job = client.submit(nested, X, **NOW)
    first, again = job.result(), client.job(job.id).result(timeout=0)
    assert repr(first.value) == repr(again.value) == repr(nested(X))
    assert first.report == again.report
    assert (first.report.id, job.status()) == (job.id, "done")
    assert re.fullmatch(
        rf"<Job {job.id}: sha256:\w{{12}} for user-\w+, done when last seen>", repr(job)
    )
    assert [each.id for each in client.jobs()] == [job.id]
    with pytest.raises(TypeError, match=r"client\.job\(id\)"):
        copy.deepcopy(job)
    job.cancel()
    assert job.status() == "cancelled"
    with pytest.raises(jw.JoulewireError) as raised:
        job.result()
    assert raised.value.code == "job_cancelled"


def test_a_named_tuple_has_its_own_class_where_that_is_imported(client):
    from joulewire_tracer.program.structure import _NAMEDTUPLES

    job = client.submit(nested, X, **NOW)
    del _NAMEDTUPLES[f"{__name__}.Pair", Pair._fields]  # as in a process that never traced it
    assert type(job.result().value["pair"]) is Pair


def test_resident_tensors_go_in_and_come_out(client):
    with client.scope():
        job = client.submit(lambda x: {"y": -x}, client.put(X), keep=True, **NOW)
    with client.scope():
        job.result()
    kept = client.job(job.id).result().value["y"]
    np.testing.assert_array_equal(kept.numpy(), -X)


def test_a_failed_verification_raises_with_the_result(client):
    x = np.random.default_rng(0).random((32, 32), np.float32)
    job = client.submit(lambda x: {"y": x @ x}, x, precision="bfloat16", verify=True, rtol=1e-6)
    with pytest.raises(jw.VerificationError, match=r"test_jobs\.py:\d+") as raised:
        client.job(job.id).result()
    np.testing.assert_allclose(raised.value.result.value["y"], x @ x, rtol=0.05)
    assert client.submit(np.negative, x, verify=True).result().report.verification.passed


@pytest.mark.parametrize("codec", ["json", "npy", "ref", "ckhd"])
def test_the_submitters_codec_need_not_be_the_readers(client, codec):
    x = X.astype(np.int32) if codec == "ref" else X
    with jw.Client(client.url, token=client.token, codec=codec) as other:
        jobs = [each.submit(lambda x: {"y": x + x}, x, **NOW) for each in (client, other)]
        for reader, job in zip((other, client), jobs, strict=True):
            np.testing.assert_array_equal(
                reader.job(job.id).result().value["y"], x + x, strict=True
            )


@pytest.mark.parametrize("memo", [b"", b"for my thesis", b"[1]", b'{"signature": 1}'])
def test_a_job_without_our_memo_gives_its_plain_outputs(server, client, memo):
    job = submit_over_http(
        server, client, "program=matmul", {"inputs": [[[1, 2]], [[3], [4]]]}, memo
    )
    assert job.result().value.tolist() == [[11.0]]


@pytest.mark.parametrize(
    ("memo", "words"),
    [
        (b'{"joulewire_memo": 2}', "upgrade joulewire"),
        (b'{"joulewire_memo": 1, "node_lines": [0]}', "memo is damaged"),
    ],
)
def test_a_memo_that_cannot_be_read_is_not_guessed_at(server, client, memo, words):
    job = submit_over_http(server, client, "program=identity", {"inputs": [[1]]}, memo)
    with pytest.raises(jw.JoulewireError, match=words):
        job.result()


def test_a_result_too_large_to_describe_is_refused(client):
    with pytest.raises(jw.LimitError, match="return a few arrays"):
        client.submit(lambda x: (-x, "a" * 2**20), X)
    assert not client.jobs()


@dataclasses.dataclass
class Record:
    y: np.ndarray


def writes_argument(x, state):
    x += 1


def writes_argument_and_plain_state(x, state):
    state.array[0] = 5
    state.total += 1
    x += 1


def writes_attribute(x, state):
    state.total = x.sum()


def writes_array(x, state):
    state.array[:] = x[0]


def appends(x, state):
    state.history.append(-x)


def breaks(x, state):
    state.array[0] = 5
    state.history.append(1)
    try:
        return f"{x.sum():.1f}"
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (writes_argument, "writes into an argument"),
        (writes_argument_and_plain_state, "writes into an argument"),
        (writes_attribute, "stores into an attribute"),
        (writes_array, "stores into an attribute"),
        (appends, "stores into an attribute"),
        (breaks, r"(?s)graph breaks.*test_jobs\.py:\d+"),
        (lambda x, state: Record(-x), "rebuild the Record"),
        (lambda x, state: [types.SimpleNamespace(y=-x)], "rebuild the SimpleNamespace"),
        (lambda x, state: collections.OrderedDict(y=-x), "rebuild the OrderedDict"),
        (lambda x, state: {object(): -x}, "rebuild the dict"),
    ],
)
def test_what_needs_the_submitter_later_is_refused_and_changes_nothing(client, function, words):
    x, state = X.copy(), types.SimpleNamespace(total=0, array=np.zeros(3), history=[])
    before = repr((x, state))
    with pytest.raises(jw.TraceError, match=words) as raised:
        client.submit(function, x, state)
    assert "use client.run" in str(raised.value)
    assert repr((x, state)) == before
    assert not client.jobs()


def test_a_program_or_a_name_that_writes_is_refused(client):
    program, resident = jw.trace(writes_argument, X.copy(), None), client.put(X)
    client.register("submitted-writer", program)
    for runnable in (program, "submitted-writer"):
        with pytest.raises(jw.TraceError, match="writes into an argument"):
            client.submit(runnable, resident, None)
    client.unregister("submitted-writer")
    np.testing.assert_array_equal(resident.numpy(), X)
    assert not client.jobs()


def test_bad_arguments_are_refused(client):
    job = client.submit("identity", X, **NOW)
    for bad in (None, "", "..", job):
        with pytest.raises(jw.RequestError, match="not a job's id"):
            client.job(bad)
    with pytest.raises(jw.JoulewireError) as raised:
        client.job("no such?job")
    assert raised.value.code == "job_not_found"
    for bad in (-1, "1", float("nan")):
        with pytest.raises(jw.RequestError, match="give seconds"):
            job.result(bad)
    with pytest.raises(jw.RequestError, match="only with verify=True"):
        client.submit(np.negative, X, rtol=0.1)


@pytest.mark.slow
def test_only_cancelling_stops_a_job_or_an_ordinary_call(server, client):
    program = jw.trace(endless, np.array(1.0))
    job = client.submit(program, np.array(1.0), **NOW)
    with pytest.raises(jw.DeadlineError, match=f"wait of 0.05 s, the job {job.id} .* goes on"):
        job.result(timeout=0.05)
    ctrl_c = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start(), job.result()
    wait_until(lambda: job.status() == "running")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.run, program, np.array(1.0), timeout=100, **NOW)
        (ordinary,) = wait_until(lambda: client.jobs()[1:])
        with pytest.raises(jw.RequestError):
            ordinary.result()
        ordinary.cancel()
        job.cancel()
        assert (call.exception().code, job.status()) == ("job_cancelled", "cancelled")
    server.wait_for(workers=2, busy=0)


@pytest.mark.slow
def test_a_jobs_own_timeout_fails_it(client):
    job = client.submit(endless, np.array(1.0), timeout=2, **NOW)
    with pytest.raises(jw.DeadlineError, match="deadline of 2 s"):
        job.result()
    assert job.status() == "failed"


def test_a_lost_reply_makes_no_second_job_and_a_wait_outlasts_failures(client, relay, monkeypatch):
    actions = {"POST": [LOSE_REPLY], "GET": [HANG_UP, HANG_UP, 502, 503]}
    relay.before = lambda request: (actions.get(request.method) or [None]).pop(0)
    with jw.Client(relay.url, token=client.token) as relayed:
        job = relayed.submit(np.negative, X, **NOW)
        np.testing.assert_array_equal(job.result().value, -X)
        assert not any(actions.values())
        assert [each.id for each in client.jobs()] == [job.id]
        relay.before = lambda request: HANG_UP
        with pytest.raises(jw.DeadlineError, match="may go on, but the server cannot be asked"):
            job.result(timeout=0)
        monkeypatch.setattr(_jobs, "_RESTART_SECONDS", 0.03)
        with pytest.raises(jw.ConnectError, match=f"the job {job.id} may go on"):
            job.result()


@pytest.mark.slow
def test_a_wait_rides_out_a_restart(tmp_path):
    with ThreadPoolExecutor() as pool:
        with serving(tmp_path) as first:
            job = first.client().submit(endless, np.array(1.0), **NOW)
            wait_until(lambda: job.status() == "running")
            waiting = pool.submit(job.result, 120)
        with serving(tmp_path, f"--port={first.port}"):
            assert waiting.exception().code == "job_lost"
            assert job.status() == "failed"


def test_weights_are_sent_once_for_jobs_that_are_submitted_together(client, relay):
    weights = np.random.default_rng(0).random((3, 50_000), np.float32)

    async def sweep():
        async with jw.AsyncClient(relay.url, token=client.token) as other:
            calls = (
                other.submit(lambda x, k: (x @ weights).max() * k, X, k + 0.5, **NOW)
                for k in range(20)
            )
            jobs = await asyncio.gather(*calls)
            values = [(await (await other.job(job.id)).result()).value for job in jobs]
            await jobs[0].cancel()
            assert await jobs[0].status() == "cancelled"
            assert len(await other.jobs()) == 20
            assert (await other.usage())[0].jobs >= 20
            return values

    expected = (X @ weights).max() * (np.arange(20) + 0.5)
    np.testing.assert_allclose(asyncio.run(sweep()), expected, rtol=1e-6)
    assert weights.nbytes < sum(len(each.body) for each in relay.requests) < 2 * weights.nbytes


def test_a_map_waits_for_room_in_its_users_queue(server):
    with new_user(server, max_queued_jobs=1) as (_, client):
        results = client.map(np.negative, [X + k for k in range(24)], in_flight=12, **NOW)
        assert [each.value[0, 0] for each in results] == [-k for k in range(24)]


def test_a_map_does_not_wait_for_a_quota_of_joules(server):
    refused = pytest.raises(jw.LimitError, match="max_joules_per_day")
    with new_user(server, max_joules_per_day=0) as (_, client), refused:
        list(client.map(np.negative, [X, X], **NOW))


def test_usage_covers_the_reports_which_name_their_user(server):
    with new_user(server) as (name, client):
        reports = [client.run("identity", X, **NOW).report for _ in range(2)]
        total = total_report(reports)
        (row,) = client.usage()
        assert (row.key, row.jobs, total.user) == (name, 2, name)
        assert row.low_joules <= row.joules <= row.high_joules
        assert row.joules >= total.energy.joules * 0.999
        days = [datetime.date.fromisoformat(each.key) for each in client.usage(by="day")]
        assert client.usage(since=days[0], until=str(days[-1])) == [row]
        assert client.usage(until=days[0] - datetime.timedelta(1)) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"since": datetime.datetime(2027, 1, 1)}, "since is a datetime"),
        ({"until": "yesterday"}, "until='yesterday' is not a day"),
        ({"since": "2027-01-01T00:00:00"}, "is not a day"),
        ({"since": 0}, "is not a day"),
        ({"since": "2027-01-02", "until": "2027-01-01"}, "swap them"),
        ({"by": "team"}, "'user', 'program', 'device' or 'day'"),
    ],
)
def test_usage_refuses_what_is_not_a_day_or_a_grouping(client, options, words):
    with pytest.raises(jw.RequestError, match=words):
        client.usage(**options)
