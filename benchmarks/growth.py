"""How time grows with the job, and how long the first result takes."""

import compileall
import os
import subprocess
import tempfile
import time
from functools import partial

import numpy as np

import joulewire as jw
from benchmarks.contenders.ours import add_one
from benchmarks.measuring import MIB, Goal, Table, in_turns, milliseconds, timed
from benchmarks.processes import ROOT, python_of, running
from benchmarks.wire import together


def _chain(x, steps):
    for _ in [None] * steps:  # not a range, which would be captured
        x = x + 1
    return x


def _checked(client, program, arguments, expected):
    def check(actual):
        if not jw.compare(actual, expected, rtol=0).passed:
            raise SystemExit("a wrong result")

    return timed(lambda: client.run(program, *arguments).value, check, 3)


def tenfold():
    def of_bytes(scale):
        x = np.ones(scale * 4 * MIB, np.float32)
        return _checked(client, add_one, [x], x + 1)

    def of_tensors(scale):
        arrays = tuple(np.full(16, index, np.float32) for index in range(scale * 100))
        return _checked(client, "identity", arrays, arrays)

    def of_nodes(scale):
        x = np.ones(16, np.float32)
        return _checked(client, _chain, [x, scale * 500], x + scale * 500)

    def of_clients(scale):
        return partial(together, [ours.driver("program") for _ in range(scale * 2)], 100)

    axes = {
        "bytes, from 16 MiB": of_bytes,
        "tensors, from 100": of_tensors,
        "additions in an unrolled loop, from 500": of_nodes,
        "clients of 100 calls each, from 2": of_clients,
    }
    rows, goals = [], []
    with running("ours") as (ours,), ours.sdk() as client:
        for name, make in axes.items():
            small, large = in_turns({scale: make(scale) for scale in (1, 10)}, 5).values()
            rows.append([name, milliseconds(small), milliseconds(large)])
            goals.append(Goal(f"ten times the {name}", large / small, 12))
    return Table("Ten times the work: median ms", ["", "once", "ten times"], rows, goals)


def _stencil(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def first_result():
    u, rows = np.random.default_rng(0).random((256, 256)), []
    with running("ours") as (ours,), ours.sdk() as client:
        client.run(add_one, u)
        for steps in (10, 100, 1000):
            start = time.perf_counter()
            program = jw.trace(_stencil, u, steps)
            traced = time.perf_counter()
            result = client.run(program, u, steps)
            total, timing = time.perf_counter() - start, result.report.timing
            np.testing.assert_allclose(result.value, _stencil(u, steps), rtol=1e-12)
            parts = [traced - start, timing.compile_seconds, timing.run_seconds]
            cells = map(milliseconds, [*parts, total - sum(parts), total])
            rows.append([f"{steps:,} steps", result.report.executor, *cells])
    headings = ["", "`auto` chose", "tracing", "compiling", "running", "sending, checking", "total"]
    return Table("First result of a 256² stencil in a plain `for`: ms", headings, rows, [])


_STARTING = """
import statistics, time, numpy as np
start = time.perf_counter()
import joulewire as jw
imported = time.perf_counter()
with jw.local() as client:
    assert client.run(lambda x: x + 1, np.array(1.0)).value == 2
    answered, firsts, x = time.perf_counter(), [], np.arange(100.0)
    time.sleep(4)  # for the other workers to start
    for op in (np.sin, np.cos, np.tanh, np.sqrt, np.log1p, np.arctan, np.cumsum):
        function = lambda x: (op(x) * 2 + x).sum()
        before = time.perf_counter()
        value = client.run(function, x).value
        firsts.append(time.perf_counter() - before)
        assert np.isclose(value, function(x))
    print(imported - start, answered - imported, statistics.median(firsts))
"""


def starting():
    # As installing the release did; PYTHONDONTWRITEBYTECODE would keep a clone from doing it.
    for package in ("client", "protocol", "service", "tracer"):
        compileall.compile_dir(ROOT / package, quiet=1)
    runs = {"ours": [], "released": []}
    for _ in range(5):
        for module, figures in runs.items():
            # With a folder of its own, so that no compiled code is left from another run.
            with tempfile.TemporaryDirectory() as folder:
                environment = os.environ | {"XDG_DATA_HOME": folder}
                printed = subprocess.check_output(
                    [python_of(module), "-c", _STARTING], env=environment
                )
            figures.append(list(map(float, printed.split())))
    now, before = (np.median(figures, axis=0) for figures in runs.values())
    names = [
        "`import joulewire`, beyond NumPy",
        "`jw.local()` to the first result",
        "the first result of each new small function after that",
    ]
    rows = [
        [name, milliseconds(a), milliseconds(b)]
        for name, a, b in zip(names, now, before, strict=True)
    ]
    goals = [
        Goal(f"{names[row]} / the release", now[row] / before[row], most)
        for row, most in ((1, 0.6), (2, 0.3))
    ]
    return Table("Starting: median ms", ["", "joulewire", "first release"], rows, goals)
