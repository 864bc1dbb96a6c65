"""A plain Python loop, timed in NumPy and on a private server, with its joules."""

from time import perf_counter

import numpy as np

import joulewire as jw


def relax(u):
    for _ in range(200):
        for i in range(1, len(u) - 1):
            for j in range(1, len(u) - 1):
                u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
    return u


grid = np.random.default_rng(0).random((200, 200))
start = perf_counter()
expected = relax(grid.copy())
print(f"NumPy: {perf_counter() - start:.2f} s")

with jw.local() as client:  # a private server; or jw.Client("https://gpu-box:8470", token=...)
    for call in ("first call", "second call"):
        start = perf_counter()
        result = client.run(relax, grid.copy())
        print(f"joulewire, {call}: {perf_counter() - start:.2f} s")

print("same result:", np.array_equal(result.value, expected))
print("energy:", result.report.energy)
