"""The cost model, against counts made by hand."""

import numpy as np
import pytest

from joulewire_protocol.graph.cost import estimate
from joulewire_protocol.tensors import TensorType
from tests.support.execution import build


def doubles(*shape):
    return TensorType(np.dtype(float), shape)


def cost(function, *arguments):
    return estimate(build(function, *arguments), arguments)


def matmul(op, a, b):
    return op("dot_general", a, b, lhs_contracting_dims=[1], rhs_contracting_dims=[0])


def negate(op, x):
    return op("negate", x)


def repeated(step, count):
    def function(op, x):
        for index in range(count):
            x = step(op, x, index)
        return x

    return function


def test_a_matrix_product():
    found = cost(matmul, doubles(2, 3), doubles(3, 5))
    all_bytes = 8 * (6 + 15 + 10)
    assert found[:3] == (2 * 2 * 3 * 5, all_bytes, all_bytes)
    assert found.exact


def test_cholesky_is_a_third_of_n_cubed():
    assert cost(lambda op, a: op("cholesky", a), doubles(2, 30, 30)).flops == 2 * 30**3 // 3


def test_a_constant_is_read_once_and_dead_values_are_freed():
    found = cost(repeated(lambda op, x, _: op("add", x, 1), 100), doubles(1000))
    assert (found.flops, found.memory_bytes) == (100_000, 100 * 16_008)
    assert found.peak_bytes == pytest.approx(3 * 8000, abs=8)


@pytest.mark.parametrize("reduced", [False, True])
def test_a_broadcast_to_terabytes_shows(reduced):
    def function(op, x):
        wide = op("broadcast_in_dim", x, shape=(10**6, 10**6), dimensions=())
        return op("reduce", wide, combine="add", dimensions=(0, 1)) if reduced else wide

    assert cost(function, doubles()).peak_bytes == pytest.approx(8e12)


def test_pairwise_differences_count_once():
    def function(op, p):
        a, b = (op("broadcast_in_dim", p, shape=(999, 999, 3), dimensions=(i, 2)) for i in (0, 1))
        return op("reduce", op("subtract", a, b), combine="add", dimensions=(0, 1))

    assert cost(function, doubles(999, 3)).peak_bytes == pytest.approx(8 * 999 * 999 * 3, rel=0.01)


def test_a_convolution_needs_room_for_its_padding():
    def function(op, x):
        return op("convolution", x, x, strides=[10**12], dilations=[1], low=[10**12], high=[0])

    assert cost(function, doubles(1, 1, 1)).peak_bytes == pytest.approx(8e12)


def test_a_repeated_output_needs_room_each_time():
    assert cost(lambda op, x: [x] * 9, doubles(10)).peak_bytes == 10 * 80


def test_loops_and_branches():
    x = doubles(10)
    cheap, dear = build(negate, x), build(repeated(lambda op, x, _: negate(op, x), 3), x)
    scan = cost(lambda op, x: op("scan", x, body=dear, length=1000, carry_count=1), x)
    assert (scan.flops, scan.exact) == (30_000, True)
    assert scan.compile_seconds < 1

    def branch(op, x):
        return op("if", np.True_, x, true_branch=cheap, false_branch=dear)

    nested = cost(lambda op, x: op("scan", x, body=build(branch, x), length=2, carry_count=1), x)
    assert (nested.flops, nested.exact) == (60, False)
    cond = build(lambda op, x: op("constant", dtype="bool", value=True), x)
    loop = cost(lambda op, x: op("while", x, cond=cond, body=dear), x)
    assert (loop.flops, loop.exact) == (30, False)


def write_element(op, x, index):
    first = op("slice", x, starts=(0, 0), limits=(1, 1), strides=(1, 1))
    return op("update_slice", x, negate(op, first), starts=divmod(index, 64), strides=(1, 1))


@pytest.mark.parametrize(
    ("step", "quick", "slow"),
    [
        (lambda op, x, _: negate(op, x), 5000, 30_000),
        (lambda op, x, _: matmul(op, x, x), 1000, 4000),
        (write_element, 200, 1000),
    ],
)
def test_long_unrolled_loops_are_slow_to_compile(step, quick, slow):
    seconds = [cost(repeated(step, n), doubles(64, 64)).compile_seconds for n in (quick, slow)]
    assert seconds[0] < 20 < seconds[1]
