"""Runs one contender's server or client: `python -m benchmarks.contenders MODULE ROLE PORT`.

Each module has `serve(port)`, and client functions that take the port and give `call(x) -> x + 1`.
A client reads lines of `ELEMENTS CALLS`, and answers each with the seconds of every call.
"""

import importlib
import json
import sys
import time

import numpy as np


def drive(call):
    inputs = {}
    for line in sys.stdin:
        elements, calls = map(int, line.split())
        if elements not in inputs:
            x = np.random.default_rng(0).random(elements, np.float32)
            inputs[elements] = x, x + 1
        x, expected = inputs[elements]
        seconds = []
        for _ in range(calls):
            start = time.perf_counter()
            result = call(x)
            seconds.append(time.perf_counter() - start)
            if result.dtype != x.dtype or not np.array_equal(result, expected):
                sys.exit("a wrong result")
            del result
        print(json.dumps(seconds), flush=True)


module, role, port = sys.argv[1:]
made = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), role)(int(port))
if role != "serve":
    drive(made)
