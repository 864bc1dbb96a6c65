"""Deadlines on a busy server. A job here sleeps for as many seconds as its input says."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import joulewire as jw
from tests.support.arrays import assert_identical
from tests.support.servers import expect, serving, wait_until

pytestmark = pytest.mark.one_machine
ONE = np.array(1.0)


@pytest.fixture(scope="module")
def _sleepy(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("sleepy"), fault="slow_jobs") as server:
        with server.client() as client:
            client.register("sleep", jw.trace(np.arcsinh, ONE))
        yield server


@pytest.fixture
def sleepy(_sleepy):
    _sleepy.wait_for(workers=1, busy=0, queued=0)
    restarts = _sleepy.metric("worker_restarts_total")
    yield _sleepy
    _sleepy.wait_for(workers=1, busy=0)
    assert _sleepy.metric("worker_restarts_total") == restarts


def sleep(server, seconds, timeout=60):
    route = f"/v1/execute?program=sleep&executor=reference&timeout={timeout}"
    return server.http.post(route, json=seconds)


def test_the_excess_is_refused_and_no_worker_is_killed(sleepy):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: sleep(sleepy, 0.25, timeout=0.9), range(16)))
    statuses = [reply.status_code for reply in replies]
    assert set(statuses) == {200, 504}
    assert statuses.count(200) >= 3


def test_a_deadline_that_has_passed_starts_nothing(sleepy):
    series = 'attempts_total{ending="abandoned",task="run"}'
    before = sleepy.metric(series)
    reply = sleepy.http.post("/v1/execute?program=identity&timeout=1e-9", json=1)
    expect(reply, 504, "deadline_exceeded", "1e-09 s before it reached the queue; give a longer")
    assert sleepy.metric(series) == before


def test_a_job_known_to_be_too_long_is_refused_without_starting(sleepy):
    with sleepy.client() as client:
        program, x = jw.trace(lambda x: np.arcsinh(x) + 1, ONE), np.array(0.5)
        client.run(program, x, executor="reference")
        with pytest.raises(jw.DeadlineError, match=r"not started.*recent runs took"):
            client.run(program, x, executor="reference", timeout=0.2)


def test_a_compile_outlives_its_deadline_so_that_a_retry_is_warm(sleepy):
    with sleepy.client() as client:
        client.register("slow-to-compile", jw.trace(np.arccosh, ONE))
        with pytest.raises(jw.DeadlineError):
            client.run("slow-to-compile", ONE, executor="xla", timeout=0.2)
        result = client.run("slow-to-compile", ONE, executor="xla")
    assert (result.value, result.report.timing.compile_seconds) == (0, 0)
    series = 'attempt_joules_total{ending="abandoned",method="modelled",task="run"}'
    assert sleepy.metric(series) > 0


def test_behind_a_long_job_a_put_is_served_and_a_first_call_times_out(sleepy):
    large = np.arange(300_000.0).reshape(500, -1).T
    with sleepy.client() as client, ThreadPoolExecutor() as pool:
        long = pool.submit(sleep, sleepy, 3.0)
        sleepy.wait_for(busy=1)
        tensors = [client.put(x) for x in (np.arange(3.0), large)]
        assert_identical(tensors[1].numpy(), large)
        with pytest.raises(jw.DeadlineError, match=r"0\.\d+ s"):
            client.run(lambda x: x * 31 + 7, ONE, timeout=0.3)
        assert not long.done()
        assert long.result().status_code == 200


def test_a_profile_keeps_to_its_time_when_the_reference_is_slow(tmp_path):
    def creeping(x):
        return jw.fori_loop(0, 1000, lambda _, value: value + np.arcsinh(value) * 0, x)

    flags = ["--profile-seconds=4"]
    with serving(tmp_path, *flags, fault="slow_jobs") as server, server.client() as client:
        profile = client.profile(creeping, np.array(0.1))  # the reference would need 100 s
        assert profile.best is None
        assert "float64 reference did not finish" in profile.notes[0]
        assert {row.executor for row in profile.rows} <= {"xla"}
        assert "reference" in {failure.executor for failure in profile.failures}


@pytest.mark.slow
def test_a_profile_whose_worker_is_killed_is_made_again(tmp_path):
    with serving(tmp_path) as server, server.client() as client, ThreadPoolExecutor() as pool:
        running = pool.submit(client.profile, np.negative, np.ones(10, np.float32))
        wait_until(lambda: any(each["done"] for each in server.info()["load"]["profiles"]))
        os.kill(server.info()["workers"][0]["pid"], signal.SIGKILL)
        profile = running.result()
        assert not profile.failures
        assert {row.executor for row in profile.rows} == {"xla", "reference"}
        assert server.metric('attempts_total{ending="failed",task="profile"}') == 1


@pytest.mark.slow
def test_a_stopped_worker_is_replaced_whether_idle_or_starting(tmp_path):
    with serving(tmp_path) as server, server.client() as client:
        parent = psutil.Process(server.process.pid)
        (idle,) = parent.children()
        idle.suspend()
        (starting,) = wait_until(lambda: [each for each in parent.children() if each != idle])
        time.sleep(0.2)  # until it is the worker's program, and no longer half of a fork
        starting.suspend()
        expect(server.http.get("/health/ready"), 503, "busy", "no worker")
        assert client.run("identity", ONE).value == 1
        assert server.info()["workers"][0]["pid"] not in (idle.pid, starting.pid)
