"""The `demo` command: a layer of a transformer, run on both executors and checked."""

import time

import numpy as np
import typer

from joulewire._local import local
from joulewire_protocol.comparison import compare
from joulewire_protocol.tensors import Array
from joulewire_protocol.units import format_seconds

_BATCH, _TOKENS, _WIDTH, _HEADS = 4, 256, 512, 8


def attention(x: Array, weights: dict[str, Array]) -> Array:
    """Causal multi-head self-attention."""
    batch, tokens, width = x.shape
    query, key, value = (
        (x @ weights[name]).reshape(batch, tokens, _HEADS, -1).transpose(0, 2, 1, 3)
        for name in ("query", "key", "value")
    )
    scores = query @ key.transpose(0, 1, 3, 2) / (width / _HEADS) ** 0.5
    scores = np.where(np.tri(tokens, dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = (shares / shares.sum(axis=-1, keepdims=True)) @ value
    result: Array = mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, width) @ weights["output"]
    return result


def demo() -> None:
    """Run an attention layer on a private server, check it, and print its time and energy."""
    random = np.random.default_rng(0)
    x = random.standard_normal((_BATCH, _TOKENS, _WIDTH), np.float32)
    weights = {
        name: random.standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5
        for name in ("query", "key", "value", "output")
    }
    typer.echo(f"Attention with {_HEADS} heads on float32{list(x.shape)}")
    attention(x, weights)
    start = time.perf_counter()
    expected = attention(x, weights)
    typer.echo(f"Local NumPy took {format_seconds(time.perf_counter() - start)}.")
    typer.echo("Starting a private server...")
    passed = True
    with local(workers=1) as client:
        for executor in ("reference", "xla"):
            first = client.run(attention, x, weights, executor=executor).report
            result = client.run(attention, x, weights, executor=executor)
            comparison = compare(result.value, expected, rtol=1e-5, atol=2e-5)
            passed = passed and comparison.passed
            compiling = format_seconds(first.timing.compile_seconds)
            typer.echo(f"\n== {executor}, second call (the first compiled for {compiling})")
            typer.echo(f"{result.report}\nagainst local NumPy: {comparison}")
    if not passed:
        raise typer.Exit(1)
