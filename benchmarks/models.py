"""Serving MiniLM, beside onnxruntime at its default settings in the caller's own process."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pydoc_data.topics import topics
from statistics import mean, median

import numpy as np

import joulewire as jw
from benchmarks import kernels
from benchmarks.compute import side_by_side, value_of
from benchmarks.measuring import Goal, Table, milliseconds
from benchmarks.processes import running
from tests.support.onnx_models import minilm_path, tokenise

_OUTPUT = "last_hidden_state"
_ROUNDS = 3
_CLIENTS = 8


def _random_feed(rows, length):
    tokens = kernels.RANDOM.integers(1000, 20_000, (rows, length))
    return {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}


def _in_process():
    import onnxruntime

    session = onnxruntime.InferenceSession(minilm_path())
    return lambda feed: session.run([_OUTPUT], feed)[0]


def _check(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def minilm():
    local, model = _in_process(), jw.load(minilm_path())
    rows, goals = [], []
    with running("ours") as (ours,), ours.sdk() as client:
        for batch, calls in ((1, 20), (32, 2)):
            feed = _random_feed(batch, 128)
            served = partial(value_of, client, model, feed)
            here, there = side_by_side(lambda f=feed: {_OUTPUT: local(f)}, served, calls=calls)
            rows.append([f"{batch} x 128 tokens", milliseconds(here), milliseconds(there)])
            goals.append(Goal(f"MiniLM served / onnxruntime, {batch} x 128", there / here, 1.3))
    title = "all-MiniLM-L6-v2 at one shape: median ms"
    return Table(title, ["", "onnxruntime, in-process", "joulewire, served"], rows, goals)


def _sentences(count):
    """Prose that every Python has: its language reference."""
    paragraphs = (each for text in topics.values() for each in text.split("\n\n"))
    prose = (" ".join(each.split()) for each in paragraphs if each[:1].isupper())
    found = {each for text in prose for each in re.findall(r"[A-Z].*?\.(?= [A-Z]|$)", text)}
    return random.Random(0).sample(sorted(found), count)


@contextmanager
def _here():
    yield _in_process


@contextmanager
def _through_sdk():
    def load():
        client.register("minilm", jw.load(minilm_path()))
        return lambda feed: client.run("minilm", feed).value[_OUTPUT]

    with running("ours") as (ours,), ours.sdk() as client:
        yield load


@contextmanager
def _through_tritonclient():
    from tritonclient import http

    def infer(feed):
        inputs = [http.InferInput(name, array.shape, "INT64") for name, array in feed.items()]
        for each, array in zip(inputs, feed.values(), strict=True):
            each.set_data_from_numpy(array)
        return client.infer("minilm", inputs, headers=headers).as_numpy(_OUTPUT)

    def load():
        client.load_model("minilm", headers)
        return infer

    with running("ours") as (ours,), http.InferenceServerClient(f"127.0.0.1:{ours.port}") as client:
        (ours.folder / "models/minilm.onnx").write_bytes(minilm_path().read_bytes())
        headers = {"Authorization": f"Bearer {ours.token}"}
        yield load


def sentences():
    """Each round has a new session or a new server, which has seen no model and no shape."""
    feeds = [tokenise([each]) for each in _sentences(200)]
    expected = list(map(_in_process(), feeds))
    sides = {
        "onnxruntime, in-process": _here,
        "the SDK": _through_sdk,
        "tritonclient": _through_tritonclient,
    }
    samples = {name: [] for name in sides}
    for _ in range(_ROUNDS):
        for name, side in sides.items():
            with side() as load:
                start = time.perf_counter()
                infer = load()
                loaded = time.perf_counter()
                found = list(map(infer, feeds))
                samples[name].append((loaded - start, time.perf_counter() - loaded))
            _check(found, expected)
    medians = {name: [*map(median, zip(*each, strict=True))] for name, each in samples.items()}
    (_, home), *served = medians.items()
    goals = [
        Goal(f"MiniLM on new sentences through {name} / onnxruntime{part}", ratio, 1.2)
        for name, seconds in served
        for part, ratio in (("", seconds[1] / home[1]), (", loading too", sum(seconds) / sum(home)))
    ]
    lengths = [feed["input_ids"].size for feed in feeds]
    title = (
        f"MiniLM from a cold start on 200 sentences, one a request, of {min(lengths)} to "
        f"{max(lengths)} tokens (median {median(lengths):.0f}): median ms"
    )
    rows = [[name, *map(milliseconds, seconds)] for name, seconds in medians.items()]
    headline = f"{served[0][1][1] / home[1]:.2f}x the time of onnxruntime in-process"
    headings = ["", "loading the file", "the sentences"]
    return Table(title, headings, rows, goals, (("MiniLM, a sentence at a time", headline),))


def batching():
    feeds = [_random_feed(1, 16) for _ in range(80 * _CLIENTS)]
    expected = list(map(_in_process(), feeds))
    model, sizes = jw.load(minilm_path()), {"singly": None, "batched": _CLIENTS}
    samples = {name: [] for name in sizes}
    with running("ours") as (ours,), ours.sdk() as client, ThreadPoolExecutor(_CLIENTS) as pool:
        for name, size in sizes.items():
            client.register(name, model, max_batch_size=size)
        for _ in range(1 + _ROUNDS):
            for name in sizes:
                start = time.perf_counter()
                results = list(pool.map(partial(client.run, name), feeds))
                rate = len(feeds) / (time.perf_counter() - start)
                _check([each.value[_OUTPUT] for each in results], expected)
                joules = mean(each.report.energy.joules for each in results)
                samples[name].append((rate, joules, mean(r.report.batch_size for r in results)))
    medians = {name: [*map(median, zip(*each[1:], strict=True))] for name, each in samples.items()}
    singly, batched = medians.values()
    goals = [
        Goal("MiniLM's requests a second, batched / not", batched[0] / singly[0], at_least=1.6),
        Goal("its joules a request, batched / not", batched[1] / singly[1], 0.7),
    ]
    rows = [
        [name, f"{rate:.0f}", f"{joules * 1e3:.3g}", f"{size:.1f}"]
        for name, (rate, joules, size) in medians.items()
    ]
    headings = ["", "requests a second", f"mJ each, {results[0].report.energy.method}", "batch"]
    return Table(f"MiniLM at 16 tokens from {_CLIENTS} client threads", headings, rows, goals)
