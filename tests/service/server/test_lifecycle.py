"""Deadlines, deaths and restarts."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import joulewire as jw
from tests.support.arrays import assert_identical
from tests.support.servers import endless, expect, has_ended, serving, wait_until

ONE = np.array(1.0)
LARGE = np.arange(100_000.0)


@pytest.fixture(scope="module")
def _lone(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("lone"), "--max-queue-length=5") as server:
        with server.client() as client:
            client.register("endless", jw.trace(endless, ONE))
        yield server


@pytest.fixture
def lone(_lone):
    """A server with one idle worker, which a test may kill."""
    _lone.wait_for(workers=1, busy=0, queued=0)
    return _lone


def start_call(server, route):
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nauthorization: Bearer {server.token}\r\n"
        "content-type: application/json\r\ncontent-length: 1\r\n\r\n1".encode()
    )
    return connection


def kill_busy_worker(server):
    (worker,) = server.wait_for(workers=1, busy=1)["workers"]
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: worker["pid"] not in [each["pid"] for each in server.info()["workers"]])


def test_an_endless_loop_is_killed_after_its_deadline_and_nothing_is_lost(lone, executor):
    with lone.client() as client:
        tensor = client.put(LARGE)
        # Compile it first, on an input that ends the loop: a compiling worker is not killed.
        client.run("endless", np.array(-1.0), executor=executor)
        restarts = lone.metric("worker_restarts_total")
        with pytest.raises(jw.DeadlineError, match=r"0\.5 s while it ran"):
            client.run("endless", ONE, executor=executor, timeout=0.5)
        assert lone.http.get("/health/live").status_code == 200
        assert_identical(client.run(np.negative, tensor).value, -LARGE)
        assert lone.metric("worker_restarts_total") == restarts + 1


def test_a_job_is_tried_twice_and_then_fails_alone(lone):
    with lone.client() as client, ThreadPoolExecutor() as pool:
        doomed = pool.submit(client.run, "endless", ONE)
        kill_busy_worker(lone)
        lone.wait_for(busy=1)  # on a cluster, a job that was already waiting could go first
        waiting = pool.submit(lone.http.post, "/v1/execute?program=identity", json=[7])
        lone.wait_for(queued=1)
        kill_busy_worker(lone)
        with pytest.raises(jw.WorkerLostError, match="second attempt"):
            doomed.result()
        assert waiting.result().json()["outputs"][0]["data"] == [7]


def test_a_retried_job_says_so(lone):
    with lone.client() as client, ThreadPoolExecutor() as pool:
        client.run("identity", ONE)
        os.kill(lone.info()["workers"][0]["pid"], signal.SIGSTOP)
        future = pool.submit(client.run, "identity", LARGE)
        kill_busy_worker(lone)
        expect(lone.http.get("/health/ready"), 503, "busy", "no worker")
        assert_identical(future.result().value, LARGE)
        assert future.result().report.attempts == 2


def test_the_queue_is_bounded_and_work_whose_client_left_never_starts(lone):
    # Compile it first, on an input that ends the loop: a compiling worker is not killed.
    endless_call = "/v1/execute?program=endless&executor=xla"
    assert lone.http.post(endless_call, json=-1).status_code == 200
    restarts = lone.metric("worker_restarts_total")
    with start_call(lone, endless_call):
        lone.wait_for(busy=1)
        reply = lone.http.post("/v1/execute?program=identity&timeout=0.1", json=1)
        expect(reply, 504, "deadline_exceeded", "while it waited")
        with ExitStack() as clients:
            for _ in range(5):
                clients.enter_context(start_call(lone, endless_call))
            lone.wait_for(queued=5)
            reply = lone.http.post("/v1/execute?program=identity", json=1)
            expect(reply, 503, "busy", "max_queue_length=5")
            assert reply.headers["retry-after"]
        lone.wait_for(queued=0, busy=1)
    assert lone.http.post("/v1/execute?program=identity", json=1).status_code == 200
    assert lone.metric("worker_restarts_total") == restarts + 1  # only the first had started


def test_a_profile_has_the_machine_to_itself_until_its_client_leaves(server):
    with ThreadPoolExecutor() as pool:
        with start_call(server, "/v1/profile?program=identity"):
            wait_until(lambda: server.info()["load"]["profiles"])
            waiting = pool.submit(server.http.post, "/v1/execute?program=identity", json=1)
            server.wait_for(workers=2, queued=1)
        assert waiting.result().status_code == 200
    wait_until(lambda: "'/v1/profile' 499" in server.log())


def test_one_long_job_does_not_hold_up_short_ones(server, client):
    client.register("endless", jw.trace(endless, ONE))
    with start_call(server, "/v1/execute?program=endless&timeout=3") as long:
        server.wait_for(busy=1)
        with start_call(server, "/v1/profile?program=identity"):  # nor does one that waits for it
            server.wait_for(queued=1)
            assert client.run("matmul", LARGE, LARGE, executor="reference").value == LARGE @ LARGE
        assert sum(worker["busy"] for worker in client.info()["workers"]) == 1
        assert long.recv(12) == b"HTTP/1.1 504"
    server.wait_for(workers=2)


def test_one_graph_is_compiled_once(client):
    program = jw.trace(lambda x: x * 12345, ONE)
    reports = [client.run(program, ONE, executor="xla").report for _ in range(100)]
    assert sum(report.timing.compile_seconds > 0 for report in reports) == 1


def test_sigterm_drains_and_a_restart_finds_all_that_is_sound(tmp_path):
    def shift(by):
        weights = LARGE + by
        return jw.trace(lambda x: x + weights, ONE)

    with serving(tmp_path) as server, server.client() as client, ThreadPoolExecutor() as pool:
        for name, by in [("damaged", 0), ("Kept", 1), ("kept", 5), ("kept", 2), ("deleted", 3)]:
            client.register(name, shift(by))
        client.unregister("deleted")
        worker = psutil.Process(server.info()["workers"][0]["pid"])
        worker.suspend()
        running = pool.submit(client.run, "kept", ONE)
        server.wait_for(busy=1)
        server.process.terminate()
        worker.terminate()  # as a service manager would
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", server.port)))
        worker.resume()
        assert_identical(running.result().value, LARGE + 3)
        assert server.process.wait(30) == 0
        wait_until(lambda: has_ended(worker))
    (entry,) = [p for p in (tmp_path / "data/programs").iterdir() if b'"damaged"' in p.read_bytes()]
    entry.write_bytes(entry.read_bytes()[:-1] + b"\1")

    with serving(tmp_path) as server, server.client() as client:
        assert list(client.programs()) == ["identity", "matmul", "Kept", "kept"]
        assert_identical(client.run("Kept", ONE).value, LARGE + 2)
        assert_identical(client.run("kept", ONE).value, LARGE + 3)
        assert "'damaged' does not match its checksum" in server.log()
        with pytest.raises(jw.ProgramNotFoundError, match="damaged; register it again"):
            client.run("damaged", ONE)
        assert server.http.get("/v1/programs").json()["damaged"][0]["entry"] == entry.name


@pytest.mark.slow
def test_sigkill_in_the_middle_of_writes_loses_nothing_and_leaves_no_process(tmp_path):
    def version(number):
        weights = LARGE + number
        return jw.trace(lambda x: x * weights, ONE)

    acknowledged = []

    def keep_registering(client):
        for number in range(10_000):
            client.register("model", version(number))
            acknowledged.append(number)

    with (
        serving(tmp_path, workers=2) as server,
        server.client() as client,
        ThreadPoolExecutor() as pool,
    ):
        server.wait_for(workers=2)
        pool.submit(client.run, endless, ONE)
        writer = pool.submit(keep_registering, client)
        wait_until(lambda: len(acknowledged) > 10)
        workers = [psutil.Process(each["pid"]) for each in server.info()["workers"]]
        workers += psutil.Process(server.process.pid).children()
        server.process.kill()
        assert isinstance(writer.exception(), jw.ConnectError)
    wait_until(lambda: all(map(has_ended, workers)))
    with serving(tmp_path) as server, server.client() as client:
        value = client.run("model", ONE).value
        assert value[0] - acknowledged[-1] in (0, 1)
        assert_identical(value, LARGE + value[0])
