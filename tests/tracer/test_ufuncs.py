"""Every ufunc and operator, on awkward values, with NumPy's promotion."""

import itertools
import operator

import numpy as np
import pytest
import scipy.special

from joulewire_protocol.errors import ComputationError, TraceError
from joulewire_protocol.tensors import DTYPES, kind_of
from joulewire_tracer import cond, fori_loop, trace
from joulewire_tracer.numpy.elementwise import RULES
from joulewire_tracer.numpy.special import SPECIAL_RULES
from tests.support.execution import EXECUTORS
from tests.support.tracing import assert_same, check, run_eager, run_traced

_FLOATS = [0.0, -0.0, 0.3, -0.75, 1, -1, 2.5, -3.5, 7, 49, np.inf, -np.inf, np.nan]
_SIGNED_ZEROS = ("remainder", "floor_divide", "copysign", "trunc", "modf", "sign", "negative")


def awkward(dtype):
    kind = kind_of(dtype)
    if kind == "f":
        return np.array(_FLOATS, dtype)
    if kind == "c":
        return np.array([0.5 + 2j, 0.5 - 1j, -1.5 + 0.25j, 3 - 0.5j], dtype)
    if kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array([info.min, info.max, 0, 1, 2, 7, 64, *[-1, -7] * (kind == "i")], dtype)


def _operands(ufunc, dtype):
    values = awkward(dtype)
    if ufunc is np.reciprocal and dtype.kind in "biu":  # of zero, it depends on the platform
        return [values[values != 0]]
    if ufunc.nin == 1:
        return [values]
    if ufunc is np.ldexp:
        return [values[:, None], np.array([0, 3, -4, 5000, -5000], "i4")]
    return [
        values[:, None],
        values[values >= 0] if ufunc is np.power and dtype.kind == "i" else values,
    ]


@pytest.mark.parametrize("name", sorted(RULES))
@pytest.mark.parametrize("executor", ["reference", pytest.param("xla", marks=pytest.mark.slow)])
def test_ufunc_in_every_dtype(name, executor):
    ufunc = getattr(np, name)
    for dtype in DTYPES.values():
        operands = _operands(ufunc, dtype)
        if executor == "xla" and name in ("nextafter", "spacing"):  # it flushes subnormals
            operands = [np.where(each == 0, 1, each).astype(dtype) for each in operands]
        try:
            expected = run_eager(ufunc, *operands)
        except TypeError:
            with pytest.raises(TraceError):
                trace(ufunc, *operands)
            continue
        actual = run_traced(ufunc, *operands, executor=executor)
        assert_same(actual, expected)
        if name in _SIGNED_ZEROS and dtype.kind == "f":
            zero = np.equal(expected, 0)
            assert (np.signbit(actual)[zero] == np.signbit(expected)[zero]).all()


@pytest.mark.parametrize("name", sorted(SPECIAL_RULES))
def test_scipy_special(name):
    ufunc = getattr(scipy.special, name)
    for dtype in (DTYPES["float32"], DTYPES["float64"]):
        check(lambda *operands: ufunc(*operands), *_operands(ufunc, dtype))


def test_relative_entropy_of_numbers_far_apart():
    check(lambda x: scipy.special.rel_entr(x, x[::-1]), np.array([1e-30, 1e30], "f4"))


@pytest.mark.parametrize("apply", [operator.add, operator.truediv, operator.lt, operator.eq])
def test_promotion_between_every_pair_of_dtypes(apply):
    arrays = [awkward(dtype)[:2] for dtype in DTYPES.values()]
    pairs = list(itertools.product(range(len(arrays)), repeat=2))
    check(lambda *given: [apply(given[i][:, None], given[j]) for i, j in pairs], *arrays)


@pytest.mark.parametrize("scalar", [True, 2, 0.5, -1.0, 2j, np.float64(3), np.int8(2), np.array(2)])
@pytest.mark.parametrize("apply", [operator.mul, operator.pow, operator.ge])
def test_scalars_promote_as_in_numpy(apply, scalar):
    arrays = [np.array([1, 3], dtype) for dtype in DTYPES.values()]
    check(
        lambda *given: [(apply(x, scalar), apply(scalar, x), apply(x[0], scalar)) for x in given],
        *arrays,
    )


def test_integers_compare_exactly():
    check(lambda u: (u < 300, u > -1, u == -1, u <= 2**70), np.arange(3, dtype="u1"))
    check(
        lambda i, u: (i < u, u == i), np.array([-1, 2**62]), np.array([2**64 - 1, 2**62 + 1], "u8")
    )


def test_out_where_and_dtype():
    def function(a, b):
        np.add(a, 1, out=b, where=a > 1)
        np.divmod(a, 2, out=(a, None))
        return np.multiply(a, b, dtype="f4"), np.add(a, 0.5, out=np.empty(4, int), casting="unsafe")

    check(function, np.arange(4), np.ones(4))


def test_in_place_operators_refuse_what_numpy_does():
    with pytest.raises(TraceError, match="Cannot cast"):
        trace(lambda a: operator.iadd(a, 0.5), np.arange(3))
    with pytest.raises(TraceError, match="300 out of bounds for uint8"):
        trace(lambda a: a + 300, np.zeros(3, "u1"))


@pytest.mark.parametrize(
    "function",
    [
        lambda small, n: small + int(n),
        lambda small, n: operator.setitem(small, 0, int(n)),
        lambda small, n: operator.setitem(small, small > 0, int(n)),
        lambda small, n: np.int8(int(n)),
        lambda small, n: np.array([int(n), 1], "i1"),
        lambda small, n: np.full_like(small, int(n)),
        lambda small, n: fori_loop(0, 2, lambda i, total: total + small[1], int(n)),
        lambda small, n: cond(n < 200, lambda: small[1], lambda: 300) + small[1],
    ],
)
def test_a_python_int_that_does_not_fit_is_not_wrapped(function):
    small = np.arange(3, dtype="i1")
    check(function, small, np.array(100))
    with pytest.raises(OverflowError):
        function(small, np.array(300))
    with pytest.raises(ComputationError, match="Python integer 300 out of bounds for int8"):
        run_traced(function, small, np.array(300))


def test_a_negative_exponent_that_is_masked_out_is_no_error():
    def function(i):
        return np.power(2, i, where=i >= 0, out=np.zeros_like(i)), (2 ** i[i >= 0]).sum()

    check(function, np.array([3, -1, 0]))


@pytest.mark.parametrize("executor", EXECUTORS)
class TestOneMeaning:
    """The cases in which XLA, left to itself, departs from NumPy."""

    def test_values(self, executor):
        def function(i, f, small, big, x):
            return (
                (i + f, i / i, i.mean(), i // 0, i % 0, -i // 2, np.round(f), 2 ** (i * 0 + 64)),
                (np.cumsum(small), big + 0, np.floor(x / 49), (f + 1e8) - 1e8, np.log(x - 49)),
                f * np.nan * (f < 0),
            )

        arguments = [np.array([7, 3], "i4"), np.array([2.5, 3.5], "f4"), np.array([100, 100], "i1")]
        check(function, *arguments, np.array([2**32]), np.array([49.0, 48]), executors=[executor])

    def test_extremes_keep_nan(self, executor):
        x = np.ones(4096, "f4")
        x[77] = np.nan
        check(lambda x: (x.max(), np.min(x), x.argmax(), np.nanmax(x)), x, executors=[executor])

    def test_bfloat16_accumulates_widely(self, executor):
        assert run_traced(np.sum, np.ones(1000, DTYPES["bfloat16"]), executor=executor) == 1000

    @pytest.mark.parametrize(
        ("function", "argument", "message"),
        [
            (
                lambda i: np.arange(3.0)[i],
                [1, 5, 7],
                "index 5 is out of bounds for axis 0 with size 3",
            ),
            (lambda i: i[i[0]], [-4, 0, 0], "index -4 is out of bounds for axis 0 with size 3"),
            (lambda i: operator.setitem(i, i, 0), [0, 2], "index 2 is out of bounds"),
            (lambda i: 2**i, [1, -1], "Integers to negative integer powers are not allowed"),
            (np.linalg.inv, [[1.0, 2], [2, 4]], "Singular matrix"),
            (lambda a: np.linalg.solve(a, a[0]), [[0.0, 0], [0, 0]], "Singular matrix"),
            (np.linalg.cholesky, [[1.0, 2], [2, 1]], "Matrix is not positive definite"),
            (lambda x: x[x > 9].max(), [1.0], "zero-size array to reduction operation maximum"),
        ],
    )
    def test_errors(self, executor, function, argument, message):
        with pytest.raises((IndexError, ValueError), match=message):
            function(np.array(argument))
        with pytest.raises(ComputationError, match=message):
            run_traced(function, np.array(argument), executor=executor)


@pytest.mark.parametrize("other", [None, "text"])
def test_no_element_equals_what_is_not_a_number(other):
    check(lambda x: (x == other, other != x), np.ones((2, 3)))
