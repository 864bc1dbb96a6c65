"""Load and damaged input, on loopback: a slice in `make test-slow`, all in `make endurance`."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import joulewire as jw
from joulewire_protocol import encode
from joulewire_protocol.codecs import BY_NAME, Message
from joulewire_service import system
from tests.support.arrays import assert_identical
from tests.support.mutation import mutate
from tests.support.servers import serving

FULL = bool(os.environ.get("ENDURANCE"))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]
MIB = 2**20
# A cap on each process's heap turns a runaway allocation into an error in the log.
CAPPED = ("prlimit", f"--data={3072 * MIB}") if system.LINUX else ()
FRUGAL = ("--memory-bytes=64MiB", "--timeout-seconds=20", "--max-timeout-seconds=20")


def memory_bytes(process):
    info = process.memory_full_info()
    return getattr(info, "pss", info.rss)


def test_mixed_load_while_workers_are_killed(tmp_path):
    requests, clients = (20_000 if FULL else 2_000), 32
    weights = np.random.default_rng(0).integers(0, 9, (200, 200)).astype(np.float64)
    shift = jw.trace(lambda x: x + 1, np.zeros(100_000))
    tally, samples, finished = Counter(), [], threading.Event()

    def one(client, generator):
        number, kind = generator.randrange(1000), generator.randrange(6)
        options = {"executor": generator.choice(["reference", "xla"])}
        row = np.full(200, float(number))
        if kind == 0:
            actual, expected = client.run("layer", row, **options).value, row @ weights
        elif kind == 1:
            actual, expected = client.run("matmul", resident, row, **options).value, weights @ row
        elif kind == 2:
            large = np.full(100_000, float(number))
            actual, expected = client.run(shift, large, **options).value, large + 1
        elif kind == 3:
            kept = client.run(lambda a, b: a * b, resident, row, keep=True, **options).value
            actual, expected = kept.numpy(), weights * row
            kept.delete()
        elif kind == 4:
            actual = client.run(np.cumsum, row, verify=True, **options).value
            expected = np.cumsum(row)
        else:
            with pytest.raises(jw.InputError):
                client.run("matmul", row, row[1:], **options)
            return
        assert_identical(actual, expected)

    def load(seed):
        generator = random.Random(seed)
        with server.client() as client:
            for _ in range(requests // clients):
                try:
                    one(client, generator)
                    tally["right"] += 1
                except (jw.WorkerLostError, jw.BusyError) as error:
                    tally[error.code] += 1

    def kill():
        generator = random.Random(0)
        while not finished.wait(4):
            samples.append(psutil.Process(server.process.pid).memory_full_info().uss)
            if workers := server.info()["workers"]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(generator.choice(workers)["pid"], signal.SIGKILL)

    with serving(tmp_path, workers=2) as server, server.client() as owner:
        resident = owner.put(weights)
        owner.register("layer", jw.trace(lambda x: x @ weights, weights[0]))
        with ThreadPoolExecutor(clients + 1) as pool:
            killer = pool.submit(kill)
            try:
                list(pool.map(load, range(clients)))
            finally:
                finished.set()
            killer.result()
        assert_identical(resident.numpy(), weights)
        assert_identical(owner.run("layer", weights[0]).value, weights[0] @ weights)
        assert owner.info()["load"]["resident_tensors"] == 1
        restarts = server.metric("worker_restarts_total")
        assert "Traceback" not in server.log()
    print(dict(tally), f"{restarts:.0f} restarts; server MiB:", [size // MIB for size in samples])
    assert restarts >= 1
    assert tally["right"] > 0.99 * tally.total()
    assert samples[-1] < max(samples[: len(samples) // 2 + 1]) + 32 * MIB


def test_overload_with_deadlines_restarts_no_worker(tmp_path):
    requests, clients = (4_000 if FULL else 400), 24
    x, tally = np.linspace(0, 1, 400_000), Counter()

    def work(x, shift):
        for _ in range(8):
            x = np.sin(x) + shift
        return x

    def load(seed):
        generator = random.Random(seed)
        with server.client() as client:
            for _ in range(requests // clients):
                shift, timeout = generator.randrange(3), generator.choice([0.01, 0.2, 0.5, 2])
                options = {"executor": generator.choice(["reference", "xla"]), "timeout": timeout}
                try:
                    actual = client.run(work, x, np.array(shift), **options).value
                except jw.DeadlineError:
                    tally["late"] += 1
                else:
                    np.testing.assert_allclose(actual, expected[shift], rtol=1e-12)
                    tally["right"] += 1

    expected = [work(x, shift) for shift in range(3)]
    with serving(tmp_path, workers=2) as server, ThreadPoolExecutor(clients) as pool:
        server.wait_for(workers=2)
        list(pool.map(load, range(clients)))
        assert server.wait_for(busy=0, queued=0)["load"]["inflight_bytes"] == 0
        assert server.metric("worker_restarts_total") == 0
        assert "Traceback" not in server.log()
    print(dict(tally))
    assert min(tally["right"], tally["late"]) > 0.1 * tally.total()


def seed_programs():
    def steps(x, i):
        def body(carry, row):
            return carry + row.max(), jw.cond(carry > 0, np.exp, np.negative, row)

        y = x.copy()
        y[i] = 0.5
        return jw.scan(body, x[0, 0], y), np.sort(x[::-1, 1:].T), np.cumsum(i), x.argmax(0)

    def algebra(x, i):
        square = x @ x.T + np.arange(4.0).reshape(2, 2)
        padded = np.pad(x, 1)[i].astype(np.int8)
        return np.linalg.inv(square), np.fft.rfft(x), np.linalg.eigh(square), padded << 1

    inputs = np.arange(6.0).reshape(2, 3), np.array([1, 0])
    return [(jw.trace(function, *inputs), inputs) for function in (steps, algebra)]


def test_mutated_payloads_and_graphs(tmp_path):
    generator = random.Random(0)
    x = np.arange(6, dtype=np.float32).reshape(2, 3).T
    seeds = [("POST", "/v1/execute?program=identity&", name, encode([x], name)) for name in BY_NAME]
    repeated = np.broadcast_to(np.float32(1), (2, 3))  # its shape can grow without its data
    seeds += [("POST", seeds[0][1], name, encode([repeated], name)) for name in ("bundle", "ckhd")]
    for program, inputs in seed_programs():
        saved = program.to_message()
        graph = {"graph": saved.fields["graph"]}
        call = Message([*saved.tensors, *inputs], [*saved.names, None, None], graph)
        for name in ("bundle", "json"):
            seeds.append(("POST", "/v1/execute?", name, b"".join(BY_NAME[name].encode(call))))
            seeds.append(("PUT", "/v1/programs/p?", name, b"".join(BY_NAME[name].encode(saved))))
    statuses = Counter()
    with serving(tmp_path, *FRUGAL, launcher=CAPPED) as server:
        for number in range(100_000 if FULL else 5_000):
            method, url, codec, original = generator.choice(seeds)
            body = mutate(original, generator)
            url += generator.choice(
                ["executor=reference"] * 7 + ["executor=xla", "precision=float32"]
            )
            headers = {"content-type": BY_NAME[codec].media_type}
            reply = server.http.request(method, url, content=body, headers=headers)
            statuses[reply.status_code] += 1
            assert reply.status_code < 500, (number, url, body, server.log()[-3000:])
        assert server.metric("worker_restarts_total") == 0
    print(dict(statuses))
    assert {200, 400, 413, 422} <= set(statuses)


def test_schemathesis_finds_no_fault(tmp_path):
    # It makes up timeouts of a few nanoseconds, to which 504 is the right answer.
    (tmp_path / "schemathesis.toml").write_text(
        'checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "504"]'
    )
    with serving(tmp_path, *FRUGAL, "--profile-seconds=0.2", launcher=CAPPED) as server:
        checks = (
            "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth"
        )
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--header", f"Authorization: Bearer {server.token}", "--checks", checks]
        command += ["--seed=0", f"--max-examples={200 if FULL else 15}", "--request-timeout=60"]
        command += ["--suppress-health-check=all", "--phases=examples,fuzzing"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Traceback" not in server.log()
        waits = re.findall(r" 504 deadline_exceeded ([\d.]+)s", server.log())
        assert max(map(float, waits), default=0) < 20  # which would be a job that hung


def test_many_shapes_leave_memory_bounded(tmp_path):
    with serving(tmp_path) as server, server.client() as client:
        worker = psutil.Process(client.info()["workers"][0]["pid"])
        sizes = []
        for length in range(1, 601):
            assert (
                client.run(lambda x: np.tanh(x).sum(), np.zeros(length), executor="xla").value == 0
            )
            if length in (200, 600):
                sizes.append(memory_bytes(worker))
    assert sizes[1] < sizes[0] + 48 * MIB


def test_health_answers_while_large_json_is_decoded(server):
    body = b"[" + b"0.12345678," * (100 * MIB // 11) + b"1]"
    graph = {"version": 1, "inputs": [{}], "outputs": [1]}
    graph["nodes"] = [{"op": "reduce", "combine": "maximum", "dimensions": [0], "inputs": [0]}]
    server.http.put("/v1/programs/largest", json={"graph": graph}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        kind = {"content-type": "application/json"}
        call = pool.submit(
            server.http.post, "/v1/execute?program=largest", content=body, headers=kind
        )
        server.wait_for(busy=1)
        assert server.http.get("/health/ready").status_code == 200
        assert not call.done()
        assert call.result().json()["outputs"][0]["data"] == [1]


def test_a_tensor_past_2_gib_is_exact(tmp_path):
    x = np.resize(np.arange(251, dtype=np.uint8), 2**31 + 2**26 + 8)
    with (
        serving(tmp_path, "--max-body-bytes=3GiB", "--memory-bytes=7GiB") as server,
        server.client() as client,
    ):
        for executor in ("reference", "xla"):
            value = client.run(np.invert, x, executor=executor).value
            value += x
            assert (value.shape, value.min()) == (x.shape, 255)
            del value


def test_a_slow_compilation_is_waited_for_and_is_warm_after_a_restart(tmp_path):
    def deep(x):
        for step, _ in enumerate([None] * 1000):  # which stays unrolled
            x = np.tanh(x @ x.T + step % 7)
        return x

    x = np.eye(16)
    program, compile_seconds = jw.trace(deep, x), []
    for _ in range(2):
        with serving(tmp_path) as server, server.client() as client, ThreadPoolExecutor() as pool:
            call = pool.submit(client.run, program, x, executor="xla")
            server.wait_for(busy=1)
            assert server.http.get("/health/ready").status_code == 200
            np.testing.assert_allclose(call.result().value, deep(x))
            compile_seconds.append(call.result().report.timing.compile_seconds)
            # A new compile replaces the file. Small programs are saved only if they compile slowly.
            entries = [(path, path.stat()) for path in tmp_path.glob("data/compiled/*")]
            cached = {(path, stat.st_ino) for path, stat in entries if stat.st_size > 2**15}
            assert cached
            if len(compile_seconds) == 1:
                first = cached
    print("compile seconds, cold and warm:", compile_seconds)
    assert cached == first
