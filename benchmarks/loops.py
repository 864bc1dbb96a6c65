"""Functions with plain Python loops and branches, beside running them in the caller's process."""

import io
import re
import time
import urllib.request
import warnings
from contextlib import redirect_stdout
from functools import partial
from statistics import geometric_mean

import numpy as np

import joulewire as jw
from benchmarks import loop_kernels
from benchmarks.contenders.ours import add_one
from benchmarks.measuring import Goal, Table, in_turns, milliseconds, spread_of, timed
from benchmarks.processes import running

_FIRST_RESULT_SECONDS = 3  # beyond NumPy's own time
_BREAKS = 20


def _checker(expected):
    def check(actual):
        found = jw.compare(actual, expected, rtol=1e-7, atol=1e-7)
        if not found.passed:
            raise SystemExit(f"a wrong result: {found}")

    return check


def _served(client, function, *inputs):
    return lambda: client.run(function, *inputs).value


def loops():
    rows, speedups, firsts = [], [], []
    with running("ours") as (ours,), ours.sdk() as client:
        client.run(add_one, np.ones(1))
        for name, kernel, inputs in loop_kernels.cases():
            start = time.perf_counter()
            check = _checker(kernel(*inputs))
            local_seconds = [time.perf_counter() - start]
            served = timed(_served(client, kernel, *inputs), check)
            (first,) = served()
            local_seconds += timed(partial(kernel, *inputs), check)()
            here, there = min(local_seconds), min(served() + served())
            speedups.append(here / there)
            firsts.append(first / (here + _FIRST_RESULT_SECONDS))
            rows.append([name, *map(milliseconds, (here, first, there)), f"{here / there:.3g}"])
    goals = [
        Goal("twenty loops' speed-up, geometric mean", geometric_mean(speedups), at_least=4),
        Goal("the least of those", min(speedups), at_least=0.9),
        Goal("their first result / (NumPy's time + 3 s), the most", max(firsts), 1),
    ]
    title = "Kernels with Python loops, tracing and the wire included: ms, the better of two calls"
    headings = ["", "local NumPy", "first result", "repeat call", "speed-up"]
    headline = "twenty kernels with plain Python loops", spread_of(speedups)
    return Table(title, headings, rows, goals, (headline,))


def _reversal(values):
    x = values.copy()
    for i in range(len(x) // 2):
        x[i], x[-1 - i] = x[-1 - i], x[i]
    return x


def _bubble_passes(values):
    x = values.copy()
    for _ in range(4):
        for i in range(len(x) - 1):
            if x[i] > x[i + 1]:
                x[i], x[i + 1] = x[i + 1], x[i]
    return x


def _relaxation(values):
    x, error = values.copy(), 0.0
    for _ in range(4):
        for i in range(1, len(x) - 1):
            old = x[i]
            x[i] = 0.5 * (x[i - 1] + x[i + 1])
            error = max(error, abs(x[i] - old))
    return x, error


def loop_growth():
    def contender(function, length):
        x = np.random.default_rng(0).random(length)
        return timed(_served(client, function, x), _checker(function(x)), 3)

    cases = {
        "a swap": _reversal,
        "a conditional swap": _bubble_passes,
        "a relaxation that tracks its error": _relaxation,
    }
    rows, goals = [], []
    with running("ours") as (ours,), ours.sdk() as client:
        for name, function in cases.items():
            lengths = {length: contender(function, length) for length in (200_000, 800_000)}
            short, long = in_turns(lengths, 3).values()
            rows.append([name, milliseconds(short), milliseconds(long)])
            goals.append(Goal(f"four times the length, {name}", long / short, 6))
    title = "Loops that write elements: median ms"
    return Table(title, ["", "200,000 elements", "800,000"], rows, goals)


def _announcing(x):
    for _ in range(_BREAKS):
        x = x + 1
        if x.sum() > 0:
            print("still positive")
    return x


def _solver(a, b):
    x, history = np.zeros_like(b), np.zeros(100)
    for step in range(100):
        residual = b - a @ x
        x += residual / np.diag(a)
        history[step] = np.linalg.norm(residual)
        print(f"step {step}: residual {history[step]:.3e}")
    return x, history


def _compiles(server):
    headers = {"Authorization": f"Bearer {server.token}"}
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}/metrics", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        found = re.search(r'compile_cache_total\{result="miss"\} (.*)', reply.read().decode())
    return int(float(found[1])) if found else 0


def breaks():
    random = np.random.default_rng(0)
    x, system = random.random(16), (random.random((50, 50)) + 30 * np.eye(50), random.random(50))
    with (
        running("ours") as (ours,),
        ours.sdk() as client,
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore", category=jw.JoulewireWarning),
    ):
        calls = {
            function: timed(_served(client, function, x), _checker(function(x)), 10)
            for function in (add_one, _announcing)
        }
        small, broken = in_turns(calls, 5).values()
        before = _compiles(ours)
        _checker(_solver(*system))(client.run(_solver, *system, executor="xla").value)
        compiles = _compiles(ours) - before
    each = (broken - small) / _BREAKS
    rows = [
        ["a small call, median ms", milliseconds(small)],
        [f"each of {_BREAKS} breaks, median ms", milliseconds(each)],
        ["compiles for 100 trips that print and record a residual", str(compiles)],
    ]
    goals = [
        Goal("a break / a small call", each / small, 2),
        Goal("compiles of a loop that breaks on each of 100 trips", compiles, 3),
    ]
    return Table("Graph breaks", ["", "found"], rows, goals)
