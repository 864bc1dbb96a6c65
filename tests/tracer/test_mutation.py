"""Indexing, views, aliases and writes keep NumPy's meaning."""

import operator

import numpy as np
import pytest

from joulewire_protocol.errors import ComputationError, TraceError
from joulewire_protocol.tensors import BFLOAT16
from joulewire_tracer import trace
from tests.support.execution import EXECUTORS
from tests.support.tracing import check, run_traced

CUBE = np.arange(60.0).reshape(3, 4, 5)
KEYS = [
    np.s_[1], np.s_[-1, ::-2], np.s_[..., None, 1:4], np.s_[1, 2, 3], np.s_[1, 2, 3, ...], (),
    np.s_[5:2], np.s_[[2, 0]], np.s_[:, [1, 3], [0, 4]], np.s_[[0, 1], :, [2, 3]],
    np.s_[0, :, [1, 2]], np.s_[:, [[0], [1]], 2], np.s_[..., [1, 1]], np.s_[[], 1], np.s_[True],
    np.s_[None, [0], None, [1]], np.s_[:, [0], ..., [1]], np.s_[CUBE[..., 0] > 20], np.array(1),
    np.s_[:, np.arange(4) > 1, [0, 1]],
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_keys_read_and_write(key):
    def function(a):
        taken = a[key]
        a[key] = -taken - 1
        a[key] *= 2
        return taken

    check(function, CUBE)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_traced_indices(executor):
    def function(a, index):
        i, j = index[0], index[1]
        row, element = a[i], a[i, j, 0]
        row[j, 1:] = 7
        a[:, j][0] += 1
        a[index, :, index] = a[0, :, 0]
        a[0, 0, i : i + 2] *= 3
        return row, element, a[:, 2 * j + 2 : 2 * (j + 2)], a[i, index], np.eye(3)[index]

    check(function, CUBE, np.array([2, -1, 2], "i1"), executors=[executor])


def test_a_slice_may_read_its_start_twice():
    check(lambda a, k: a[k[k[0]] : k[k[0]] + 2], CUBE.ravel(), np.array([1, 7]))
    with pytest.raises(TraceError, match="this slice depends"):
        trace(lambda a, k: a[k[0] : k[1] + 2], CUBE.ravel(), np.array([1, 7]))


def test_a_traced_slice_that_numpy_would_cut_short_fails():
    with pytest.raises(ComputationError, match="length 3 at 2 does not fit axis 0 with size 4"):
        run_traced(lambda a, i: a[i : i + 3], np.zeros(4), np.array(2))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_masks(executor):
    def function(a, b):
        a[a > 50] = 0
        a[a % 2 == 1] += b[a % 2 == 1] ** 2
        b[b[:, 0, 0] < 0] = np.arange(5)
        b[:, a[0, :, 0] > 5] = -1
        a[np.where(b > 3)] = np.sqrt(b[b > 3])
        return a[a > 9].mean(), b[a[..., 0] > 9].max(axis=0), b[a[..., 0] > 9].sum(1).std()

    check(function, CUBE, CUBE - 30, executors=[executor])


def test_views_share_and_copies_do_not():
    def function(a, i):
        views = [a.T, a[1:].reshape(-1), a[:, ::2].reshape(3, 2, 5, 1), np.flip(a), a[i].ravel()]
        copies = [a.T.reshape(-1), a[:, 1].ravel(), a[:, i].reshape(-1), +a, a.astype(float)]
        scalar, alias = a[0, 0, 0], np.asarray(a)
        for number, each in enumerate(views + copies):
            each[1] += 100**number
        scalar += 1
        alias[0, 0, 0] = -5
        return views, copies, scalar

    check(function, CUBE, np.array(1))


def test_functions_that_change_nothing_alias_only_where_numpys_do():
    def function(a):
        made = [
            np.roll(a, 0), np.tile(a, 1), np.concatenate([a]), np.clip(a, None, None), a.conj(),
            np.pad(a, 0), np.take(a, 0, 0), np.repeat(a, 1, 0), np.sum(a, ()), np.diff(a, 0),
            np.nan_to_num(a), np.einsum("ijk->ijk", a), np.resize(a, a.shape), np.real(a),
            a.astype(float, copy=False), np.ascontiguousarray(a), a.flatten(), a[..., True],
            a.diagonal(), np.split(a, 3)[1], np.broadcast_to(a, (2, *a.shape)), np.rot90(a),
        ]  # fmt: skip
        a *= 2
        return made

    check(function, CUBE)


def test_overlapping_assignment_and_swaps():
    def function(a):
        a[1:] = a[:-1]
        a[:, 1:] += a[:, :-1]
        a[0, 0], a[0, 1] = a[0, 1], a[0, 0]
        a[[0, 1]] = a[[1, 0]]
        a.flat[::7] = [1, 2]
        np.einsum("iij->ij", a[:, :3])[...] = 9
        a[2].fill(a.item(3))

    check(function, CUBE)


def test_parts_and_reinterpretations_are_views():
    def function(z, x):
        real = z.real
        z *= 2j
        real[0] = x[1]
        z.imag += 1
        x.view("u8")[...] ^= np.uint64(1 << 63)
        made = np.zeros(2, complex)
        made.real, made.imag[:] = x, x[::-1]
        return real, made

    check(function, np.array([1 + 2j, 3 - 1j]), np.array([1.5, -2.0]))


def test_setting_a_shape():
    def function(a):
        flat = a[1:]
        flat.shape = (-1,)
        flat[7] = 0
        return flat

    check(function, CUBE)


def test_assignment_casts():
    check(lambda i, x: operator.setitem(i, np.s_[:2], x * 2.7), np.arange(3), np.array([1.0, -1]))
    check(lambda x: np.concatenate([np.ones(2, BFLOAT16), x]), np.arange(3).astype(BFLOAT16))


def test_scalars_and_zero_dimensional_arrays_stay_apart():
    def function(s):
        scalar = s + 1
        kept, alias = scalar, s
        scalar += 1
        s += 1
        kinds = [isinstance(x, np.ndarray) for x in (s, scalar, s[...], s[()])]
        return kept, scalar, alias, s.copy(), scalar.reshape(()), s.item(), kinds

    check(function, np.array(2.0))


def test_a_written_argument_that_is_returned_is_the_callers_own():
    given = np.zeros(3, ">f8")
    assert run_traced(lambda a: operator.iadd(a, 1), given) is given
    assert given.tolist() == [1, 1, 1]


def test_read_only_views_refuse_writes():
    with pytest.raises(TraceError, match="read-only"):
        trace(lambda a: np.broadcast_to(a, (2, 3)).fill(0), np.zeros(3))
