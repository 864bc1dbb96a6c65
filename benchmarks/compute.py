"""Computing on the server, beside doing it in the caller's own process."""

import time
from functools import partial
from statistics import geometric_mean, median

import numpy as np

import joulewire as jw
from benchmarks import kernels
from benchmarks.measuring import Goal, Table, in_turns, milliseconds, spread_of, timed
from benchmarks.processes import running

# OpenBLAS and onnxruntime spin for a while after a call, which would tax whoever comes next.
_PAUSE_SECONDS = 0.2
_WARM_SECONDS = 4  # in which `auto` tries both executors


def side_by_side(here, there, *, tolerance=1e-4, calls=3, rounds=3):
    expected = here()

    def check(actual):
        found = jw.compare(actual, expected, rtol=tolerance, atol=tolerance)
        if not found.passed:
            raise SystemExit(f"a wrong result: {found}")

    sides = {"here": here, "there": there}
    contenders = {side: timed(call, check, calls, _PAUSE_SECONDS) for side, call in sides.items()}
    return in_turns(contenders, rounds).values()


def value_of(client, *arguments, **options):
    return client.run(*arguments, **options).value


def _warmed(client, kernel, inputs, residents):
    """NumPy's time, ours, the server's `run_seconds`, and the executor that `auto` came to."""
    reports, end = [], time.monotonic() + _WARM_SECONDS

    def served():
        reports.append((result := client.run(kernel, *residents)).report)
        return result.value

    while time.monotonic() < end:
        served()
    reports.clear()
    tolerance = 1e-4 if inputs[0].dtype == np.float32 else 1e-9
    here, there = side_by_side(partial(kernel, *inputs), served, tolerance=tolerance, rounds=5)
    return here, there, median(each.timing.run_seconds for each in reports), reports[-1].executor


def ten_kernels():
    rows, speedups, runs = [], [], []
    with running("ours") as (ours,), ours.sdk() as client:
        for name, kernel, inputs in kernels.cases():
            with client.scope():
                residents = [client.put(array) for array in inputs]
                here, there, run, executor = _warmed(client, kernel, inputs, residents)
            speedups.append(here / there)
            runs.append(run / here)
            rows.append(
                [name, *map(milliseconds, (here, there, run)), executor, f"{here / there:.2f}"]
            )
    goals = [
        Goal("ten kernels' speed-up, geometric mean", geometric_mean(speedups), at_least=2.4),
        Goal("their `run_seconds` / NumPy's time, the most", max(runs), 1.15),
    ]
    title = f"Kernels with resident inputs, after {_WARM_SECONDS} s of calls: median ms"
    headings = ["", "local NumPy", "joulewire", "its `run_seconds`", "`auto` chose", "speed-up"]
    return Table(title, headings, rows, goals, (("ten NumPy kernels", spread_of(speedups)),))


def contraction():
    """The server's own `run_seconds`, since the goal is about the executor and not the wire."""
    a, b = kernels.normal(2, 1536, 1536)
    stack = kernels.normal(64, 256, 256)
    cases = {
        "batched, 64 x 256²": (lambda x, y: x @ y, stack, stack),
        "transposed, 1536²": (lambda x, y: x.T @ y.T, a, b),
        "sliced, 1400² of 1536²": (lambda x, y: x[100:1500, 50:1450] @ y[:1400, 136:], a, b),
    }
    rows, goals = [], []
    with running("ours") as (ours,), ours.sdk() as client:
        for name, (product, *inputs) in cases.items():
            residents = [client.put(array) for array in inputs]
            check = partial(np.testing.assert_allclose, desired=product(*inputs), atol=1e-3)

            def served(product=product, residents=residents, check=check):
                time.sleep(_PAUSE_SECONDS)
                results = [client.run(product, *residents, executor="reference") for _ in range(3)]
                for result in results:
                    check(result.value)
                return [result.report.timing.run_seconds for result in results]

            local = timed(partial(product, *inputs), check, 3, _PAUSE_SECONDS)
            here, there = in_turns({"here": local, "there": served}, 7).values()
            rows.append([name, milliseconds(here), milliseconds(there)])
            goals.append(Goal(f"`dot_general` / `np.matmul`, {name}", there / here, 1.1))
    title = "`dot_general` of float32 on the reference: median ms"
    return Table(title, ["", "`np.matmul`", "`run_seconds`"], rows, goals)
