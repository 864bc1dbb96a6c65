"""Small calls that travel together still end one by one."""

import asyncio
import os
import signal
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import joulewire as jw
from joulewire_protocol import encode
from joulewire_protocol.codecs import bundle
from tests.support.arrays import assert_identical
from tests.support.servers import endless, expect, serving, wait_until
from tests.support.teams import SLEEP, member, usage

BUNDLE = {"content-type": "application/vnd.joulewire.bundle"}
TABLE = np.arange(10.0) ** 2


def requests_of(results):
    return len({each.report.id.partition("-")[0] for each in results})


def send(http, arrays, query):
    """Each call's status and reply."""
    body = b"".join(encode([each], "bundle") for each in arrays)
    headers = BUNDLE | {"joulewire-calls": str(len(arrays))}
    reply, replies = http.post(f"/v1/execute?{query}", content=body, headers=headers), []
    rest = reply.raise_for_status().content
    for ending in reply.headers["joulewire-calls"].split(","):
        status, size = map(int, ending.split(":"))
        replies.append((status, bundle.decode(rest[:size]) if status == 200 else rest[:size]))
        rest = rest[size:]
    assert not rest
    return replies


def test_each_item_has_its_own_result_report_and_charge(server, executor):
    draw = np.random.default_rng(0)
    items = [draw.random(draw.choice([3, 3, 3, 5])) for _ in range(600)]
    with member(server, f"on-{executor}", max_queued_jobs=2) as user:
        weights = user.client.put(np.array(3.0))
        pairs = [(x, weights) for x in items]
        results = user.client.map(lambda x, w: (x * w, x > 0.5), pairs, executor=executor)
        found = list(results)
        account = usage(user.http)[user.name]
    for x, result in zip(items, found, strict=True):
        assert_identical(result.value[0], x * 3)
        assert_identical(result.value[1], x > 0.5)
        assert result.value[0].flags.writeable
        assert (result.report.batch_size, result.report.attempts) == (1, 1)
        assert result.report.energy.joules > 0
    assert len({each.report.id for each in found}) == account["jobs"] == 600 > requests_of(found)
    assert account["joules"] > results.joules


def test_an_item_fails_in_its_turn_and_an_async_map_groups_too(server):
    items = [np.array([index % 10]) for index in range(300)] + [np.array([10])] * 9

    async def main():
        async with jw.AsyncClient(server.url, token=server.token) as client:
            async for result in client.map(lambda i: TABLE[i], items, executor="reference"):
                found.append(result)

    found = []
    with pytest.raises(IndexError, match="test_grouped_calls"):
        asyncio.run(main())
    assert [each.value[0] for each in found] == [*TABLE] * 30
    assert requests_of(found) < 300


def test_an_iterator_is_read_no_further_ahead_than_in_flight(client):
    def refilled(count, **options):
        walkers, results = deque([np.zeros(2)] * count), []

        def items():
            while walkers:
                yield walkers.popleft()

        for result in client.map(np.negative, items(), executor="reference", **options):
            results.append(result)
            if len(results) <= 400:
                walkers.append(result.value)
        return results

    assert requests_of(refilled(5)) == 405
    grouped = refilled(33, in_flight=32)
    assert len(grouped) == 433 > requests_of(grouped)


def test_a_list_that_the_results_lengthen_is_followed(client):
    walkers, count = [np.zeros(2)] * 8, 0
    for count, result in enumerate(client.map(np.negative, walkers, executor="reference"), 1):
        if count <= 400:
            walkers.append(result.value)
    assert count == 408


def test_reading_ahead_does_not_use_up_a_short_timeout(client):
    program = jw.trace(np.negative, np.ones(2))
    client.run(program, np.ones(2), executor="reference")
    found = list(client.map(program, np.ones((1000, 2)), executor="reference", timeout=0.5))
    assert 1000 > requests_of(found) >= 40


def test_an_async_iterator_is_refused(client):
    async def items():
        yield np.ones(2)

    with pytest.raises(jw.RequestError, match="async for each in inputs"):
        client.map(np.negative, items())


def test_loops_that_depend_on_values_go_singly_and_a_replaced_name_is_followed(client):
    found = list(client.map(endless, -np.ones((60, 1))[:, 0], executor="reference"))
    assert requests_of(found) == 60
    client.register("changing", jw.trace(np.negative, np.ones(2)))
    results = client.map("changing", np.ones((2000, 2)), executor="reference")
    before = [next(results).value[0] for _ in range(200)]
    client.register("changing", jw.trace(lambda x: x + 1, np.ones(2)))
    after = [each.value[0] for each in results]
    client.unregister("changing")
    assert (set(before), after[-1], len(after), set(after) | {-1}) == ({-1}, 2, 1800, {-1, 2})


def test_the_calls_of_one_request_fail_apart(server, client):
    client.register("lookup", jw.trace(lambda i: TABLE[i], np.array([0])))
    client.run("lookup", np.array([0]), executor="reference")
    indices = [np.array([each]) for each in (2, 99, 3, 99, 99, 4)]
    replies = send(server.http, indices, "program=lookup&executor=reference")
    client.unregister("lookup")
    assert [status for status, _ in replies] == [200, 422, 200, 422, 422, 200]
    assert [each.tensors[0][0] for status, each in replies if status == 200] == [4, 9, 16]
    for count in ("0", "7", "65", "two"):
        headers = BUNDLE | {"joulewire-calls": count}
        body = encode([np.ones(8)], "bundle")
        reply = server.http.post("/v1/execute?program=identity", content=body, headers=headers)
        expect(reply, 400, "invalid_request", "bundles of one size")


@pytest.mark.slow
@pytest.mark.one_machine
def test_a_group_that_turns_out_slow_meets_its_deadlines_and_survives_its_worker(tmp_path):
    def calls(*seconds, timeout=100):
        query = f"program=sleep&executor=reference&timeout={timeout}"
        return send(server.http, [np.array([float(each)]) for each in seconds], query)

    with serving(tmp_path, fault="slow_jobs") as server, ThreadPoolExecutor() as pool:
        server.http.put("/v1/programs/sleep", json={"graph": SLEEP})
        calls(0, 0)
        late = calls(0, 0.05, 2.5, 0, timeout=2)
        assert [status for status, _ in late] == [200, 200, 504, 504]
        server.wait_for(busy=0)
        calls(0, 0)
        running = pool.submit(calls, 3, 0, 0)
        worker = wait_until(lambda: [each for each in server.info()["workers"] if each["busy"]])[0]
        os.kill(worker["pid"], signal.SIGKILL)
        replies = running.result()
        assert [each.tensors[0][0] for _, each in replies] == [np.arcsinh(3), 0, 0]
        assert replies[0][1].fields["report"]["attempts"] == 2
        assert "Traceback" not in server.log()
