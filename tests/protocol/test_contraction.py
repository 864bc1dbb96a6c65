"""`contract` against np.einsum, on operands and outputs of every layout."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulewire_protocol.contraction import contract
from joulewire_protocol.graph import DotGeneral

MATMUL = DotGeneral(lhs_contracting_dims=(1,), rhs_contracting_dims=(0,))


def scrambled(rng, shape):
    """Small integers, in a view whose axes are permuted, reversed and strided at random."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 2, -1], len(shape))
    base = np.array(rng.integers(-4, 5, [shape[i] * abs(steps[i]) for i in order]), float)
    return base.transpose(np.argsort(order))[*(slice(None, None, step) for step in steps), ...]


@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_any_dims_on_any_layout(seed, batch_last, into):
    rng = np.random.default_rng(seed)
    batch, summed, left, right = (names[: rng.integers(3)] for names in ("bc", "kl", "mn", "pq"))
    sizes = {name: rng.choice([0, 1, 2, 3], p=[0.04, 0.2, 0.38, 0.38]) for name in "bcklmnpq"}
    sizes[rng.choice(list("mnpq"))] = 33
    lhs, rhs = ("".join(rng.permutation(list(batch + summed + free))) for free in (left, right))
    free = "".join(name for name in lhs + rhs if name in left + right)
    x, y = (scrambled(rng, [sizes[name] for name in names]) for names in (lhs, rhs))
    expected = np.einsum(f"{lhs},{rhs}->{free + batch if batch_last else batch + free}", x, y)
    node = DotGeneral(
        lhs_contracting_dims=map(lhs.index, summed),
        rhs_contracting_dims=map(rhs.index, summed),
        lhs_batch_dims=map(lhs.index, batch),
        rhs_batch_dims=map(rhs.index, batch),
        batch_last=batch_last,
    )
    out = scrambled(rng, expected.shape) if into else None
    result = contract(node, x, y, out)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert out is None or result is out


@pytest.mark.parametrize("view", [lambda a: a, np.transpose, np.flipud])
def test_out_may_overlap_an_operand(view):
    a = np.arange(64.0 * 64).reshape(64, 64)
    expected = a @ a.T
    np.testing.assert_array_equal(contract(MATMUL, a, a.T, view(a)), expected)


def test_transposed_and_sliced_operands_are_not_copied():
    x, y = np.ones((8, 256, 512))[::2, 1:200, :300], np.ones((400, 300)).T[:, :8]
    node = DotGeneral(lhs_contracting_dims=(2,), rhs_contracting_dims=(0,))
    out = np.empty((4, 199, 8))
    tracemalloc.start()
    contract(node, x, y, out)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 300).all()
    assert peak_bytes < y.nbytes


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_accumulate_in_float32(dtype):
    ones = np.ones((1, 4096), dtype)
    result = contract(MATMUL, ones, ones.T)
    assert (result.dtype, result.item()) == (dtype, 4096)


def test_tf32_has_the_digits_of_float16_and_the_range_of_float32():
    x = np.random.default_rng(0).uniform(1, 2, (1000, 1)).astype(np.float32)
    x[:4, 0] = 1 + 2**-11, 1 + 3 * 2**-11, np.inf, np.nan
    node = MATMUL.model_copy(update={"precision": "tf32"})
    result = contract(node, x * 2**60, np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(result, x.astype(np.float16).astype(np.float32) * 2**60)
