"""joulewire, with its default settings and a token. It trusts the models that it is sent."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

import joulewire as jw


def serve(port):
    (models := Path(os.environ["TMPDIR"], "models")).mkdir()
    flags = [f"--port={port}", "--trust-uploads", f"--models={models}"]
    os.execv(sys.executable, [sys.executable, "-m", "joulewire", "serve", *flags])


def add_one(x):
    return x + 1


def _function(executor, port):
    client = jw.Client(f"http://127.0.0.1:{port}")
    return lambda x: client.run(add_one, x, executor=executor).value


def _program(executor, port):
    client, programs = jw.Client(f"http://127.0.0.1:{port}"), {}

    def call(x):
        if x.size not in programs:
            programs[x.size] = jw.trace(add_one, x)
        return client.run(programs[x.size], x, executor=executor).value

    return call


def mapping(port):
    """Its input is cut into items of 64 B."""
    client = jw.Client(f"http://127.0.0.1:{port}")
    return lambda x: np.concatenate([each.value for each in client.map(add_one, x.reshape(-1, 16))])


function, program = partial(_function, "auto"), partial(_program, "auto")
function_on_xla = partial(_function, "xla")
