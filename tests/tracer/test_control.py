"""Loops and branches in the graph agree with the same calls on plain arrays."""

import numpy as np
import pytest

from joulewire_protocol.errors import ComputationError, InputError, TraceError
from joulewire_tracer import cond, dot_general, fori_loop, scan, trace, while_loop
from tests.support.execution import EXECUTORS
from tests.support.tracing import check, run_traced

ROWS = np.arange(12, dtype="f4").reshape(4, 3)
WEIGHTS = np.array([1, -2, 3], "f4")


def running_totals(rows):
    scale = rows.max()

    def step(carry, row):
        total = carry["total"] + row[0] @ WEIGHTS / scale
        return {"count": carry["count"] + 1, "total": total}, (total, row[1] * 2, None)

    return scan(step, {"total": 0, "count": 0}, (rows, rows[:, 0]), reverse=True)


def recurrence(rows):
    def step(i, state):
        state[i] += state[i - 1] * (i / 2) + np.arange(3, dtype="f4")[i % 3]
        return state

    return fori_loop(1, 4, step, rows), fori_loop(0, rows[0].argmax(), step, rows), rows


def nested(rows):
    def halve(x):
        return cond(x.max() > 4, lambda y: y / 2, lambda y: y - rows[0, 1], x)

    return scan(lambda c, row: (c, while_loop(lambda x: x.sum() > 1, halve, row)), None, rows)[1]


def aliased_carries(rows):
    def step(i, pair):
        first, second = pair
        first += 1
        total = first + second
        return total, total

    return fori_loop(0, 3, step, (rows, rows))


def edges(rows):
    return (
        fori_loop(3, 1, lambda i, x: x + 1, rows),
        scan(lambda c, row: (c + row, row.sum()), rows[0], rows[:0]),
        scan(lambda c, _: (c * 2, c), 1, length=3),
        cond(rows[0, 1] > 0, lambda: rows.sum(), lambda: 0),
        cond(True, lambda x: x, lambda x: 1 / 0, rows),
    )


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("function", [running_totals, recurrence, nested, aliased_carries, edges])
def test_traced_agrees_with_plain(function, executor):
    check(function, ROWS, executors=[executor])


def test_plain_control_flow_is_python():
    total, before = scan(lambda c, x: (c + x, c), 0, np.array([1, 2, 3]))
    assert (total, before.tolist()) == (6, [0, 1, 3])
    assert fori_loop(2, 5, lambda i, product: product * i, 1) == 24
    assert while_loop(lambda n: n < 100, lambda n: n * 3, 1) == 243
    assert cond(False, abs, str, -1) == "-1"


def test_a_loop_is_not_unrolled():
    program = trace(lambda x: fori_loop(0, 10**6, lambda i, y: y * 0.5 + x, x), ROWS)
    assert len(list(program.graph.walk())) < 20


@pytest.mark.parametrize("executor", EXECUTORS)
def test_checks_run_only_in_the_branch_taken(executor):
    def function(i, guard):
        cond(guard, lambda: WEIGHTS[i], lambda: 0)

    run_traced(function, np.array(7), np.array(False), executor=executor)
    with pytest.raises(ComputationError, match="index 7"):
        run_traced(function, np.array(7), np.array(True), executor=executor)


def _leaks(x):
    kept = []
    fori_loop(0, 2, lambda i, y: kept.append(y + 1) or y, x)
    return kept[0]


def _writes_concrete(x):
    counter = np.zeros(1)
    return fori_loop(0, 2, lambda i, y: y + counter.__iadd__(1)[0].item(), x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_leaks, "outside the call, thread or loop body"),
        (_writes_concrete, "did not make or carry"),
        (lambda x: fori_loop(0, 2, lambda i, y: x.fill(i), None), "did not make or carry"),
        (lambda x: fori_loop(0, 2, lambda i, y: y[1:], x), r"float32\[3, 3\] in place of"),
        (lambda x: while_loop(np.any, lambda y: y.astype("f8"), x), "float64.* in place of"),
        (lambda x: cond(x.any(), lambda: x, lambda: (x, x)), "another structure"),
        (lambda x: cond(x > 0, lambda: x, lambda: x), "must be one value"),
        (lambda x: scan(lambda c, y: (c, y), 0, (x, x.T)), "equally many rows"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(TraceError, match=rf"test_control.py:\d+: .*{message}"):
        trace(function, ROWS)


def test_dot_general():
    lhs, rhs = np.arange(24.0).reshape(2, 3, 4), np.arange(40, dtype="i4").reshape(4, 5, 2)
    dims = {"lhs_contracting_dims": [2], "rhs_contracting_dims": [0]}
    dims |= {"lhs_batch_dims": [0], "rhs_batch_dims": [2]}
    expected, out = np.einsum("bik,kjb->ijb", lhs, rhs), np.zeros((3, 5, 2))
    assert dot_general(lhs, rhs, **dims, batch_last=True, out=out) is out
    np.testing.assert_array_equal(out, expected)
    check(lambda a, b: dot_general(a, b, **dims), lhs, rhs)
    check(lambda a, out: dot_general(a, rhs, **dims, batch_last=True, out=out), lhs, out * 0)
    with pytest.raises(InputError, match="equal sizes"):
        dot_general(lhs, rhs, lhs_contracting_dims=[0], rhs_contracting_dims=[0])
    with pytest.raises(InputError, match=r"float64\[2, 3, 5\]"):
        dot_general(lhs, rhs, **dims, out=out)


def test_a_small_loop_that_shifts_a_reused_value_compiles():
    def step(carry, _):
        squares = carry * carry + 1
        return np.concatenate([squares[1:], squares[:1]]) * squares, None

    check(lambda x: scan(step, x, length=3)[0], np.arange(4.0), executors=["xla"])
