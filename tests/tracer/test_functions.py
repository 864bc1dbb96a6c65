"""Every traceable function, against eager NumPy. A case's parameters name its arguments."""
# ruff: noqa: E501

import inspect

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from joulewire_tracer.numpy.dispatch import IMPLEMENTATIONS, name_of
from tests.support.tracing import check

_random = np.random.default_rng(0)
_square = _random.normal(size=(2, 4, 4))
_complex = _random.normal(size=(4, 4)) + 1j * _random.normal(size=(4, 4))
ARRAYS = {
    "v": _random.normal(size=6),
    "w": _random.uniform(1, 2, size=6).astype("f4"),
    "long": _random.normal(size=101),
    "m": _random.normal(size=(4, 6)),
    "f": _random.normal(size=(4, 6)).astype("f4"),
    "h": _random.normal(size=(4, 6)).astype("f2"),
    "t": _random.normal(size=(2, 3, 4)),
    "fortran": np.asfortranarray(_random.normal(size=(4, 6))),
    "n": np.array([[1, np.nan, 3, -2], [np.nan] * 4, [7, 5, np.inf, 0.5], [4, 2, 9, np.nan]]),
    "i": _random.integers(-9, 9, size=(4, 6)).astype("i4"),
    "u": _random.integers(0, 255, size=(4, 8)).astype("u1"),
    "k": np.array([3, 0, 1, 3, 2, 1]),
    "b": _random.random((4, 6)) < 0.5,
    "z": _complex,
    "s": np.array(1.5),
    "j": np.array(2),
    "e": np.zeros((2, 0)),
    "spd": _square @ _square.mT + np.eye(4),
    "hermitian": _complex @ _complex.conj().T + np.eye(4),
}
la, fft = np.linalg, np.fft

# fmt: off
CASES = [
    # Making, copying and describing
    lambda m, s: (np.zeros((2, 3)) + s, np.ones(3, "i1") * s, np.full((2, 6), m[0]), np.full(2, s, int)),
    lambda f, s: (np.zeros_like(f), np.ones_like(f, int, shape=3), np.full_like(f, s), np.full_like([1], s)),
    lambda m: (np.empty((2, 3)).shape, np.empty_like(m).dtype.name, np.ndarray(3, "f4").nbytes),
    lambda v, f: (np.array([v[0], 1]), np.array([[f[0, 0], 2], v[:2]]), np.array(v, "f4", ndmin=3)),
    lambda m: (np.asarray(m) is m, np.asanyarray(m[0, 0]), np.copy(m.T).strides, np.from_dlpack(m)),
    lambda m: (np.ascontiguousarray(m.T).strides, np.asfortranarray(m).ravel("K"), np.asarray_chkfinite(m)),
    lambda m, z: (np.astype(m * 9, "i2"), m.astype(bool), z.astype("f4"), z.astype(bool), m.astype("c8")),
    lambda v, k: (np.float32(v[0]), np.float64(k), np.int32(v * 9), np.complex128(k[0]), np.bool(v[1])),
    lambda f, z: (np.result_type(f, 1.0).name, np.can_cast(f, "f8"), np.iscomplexobj(z), np.isrealobj(z)),
    lambda m: (np.shape(m), np.ndim(m), np.size(m, 1), np.isscalar(m[0, 0]), np.iterable(m.sum())),
    lambda z: (z[np.tril_indices_from(z)], z[np.triu_indices_from(z, 1)], z[np.diag_indices_from(z)]),
    lambda f: np.common_type(f).__name__,
    lambda m, v, b: np.copyto(m, v, where=b),
    lambda v, s: (np.r_[0, v, s, 1:3], np.c_[v, v], np.mgrid[0:2, 0:6] * v, np.ogrid[0:1:6j] + v),
    lambda m, u, z: (m.view("i8"), u.view("u4"), z.view("f8"), m.view("c16"), m.view("u1"), u.view("i1")),
    # Views and arrangement
    lambda t: (np.transpose(t, (1, 2, 0)), np.swapaxes(t, 0, -1), np.moveaxis(t, 0, -1), np.rollaxis(t, 2)),
    lambda t: (np.reshape(t, (4, -1), order="F"), np.ravel(t.T), t.flatten("F"), np.matrix_transpose(t)),
    lambda fortran: (fortran.ravel("K"), fortran.reshape(6, 4, order="A"), fortran[1:, ::2], fortran.copy()),
    lambda t: (np.squeeze(t[:1, :, :1]), np.expand_dims(t, (0, -1)), t[:1].squeeze(0), t.mT),
    lambda v, m: (np.broadcast_to(v, (2, 6)), np.broadcast_arrays(v, m[:, :1], 1)),
    lambda s, v: (np.atleast_1d(s), np.atleast_2d(v, s), np.atleast_3d(v)),
    lambda t, m: (np.diagonal(t, 1, 0, 2), np.diag(m, -1), np.diag(m[0], 1), np.diagflat(m[:2, :2]), np.trace(t)),
    lambda t, m: (np.flip(t), np.flip(t, 1), np.fliplr(m), np.flipud(m), np.rot90(m), np.rot90(t, 3, (1, 2))),
    lambda m: (np.roll(m, 2), np.roll(m, (1, -2), (0, 1)), np.tile(m, (2, 1, 2)), np.resize(m, (5, 7))),
    lambda m: (np.repeat(m, 2), np.repeat(m, 3, 0), np.repeat(m, [1, 0, 2, 1], 0), m.repeat(2, -1)),
    lambda m, long: (sliding_window_view(m, (2, 3)), sliding_window_view(long, 40)[::7]),
    lambda m: as_strided(m, (3, 2, 2), (m.strides[0], m.strides[0], m.strides[1])),
    lambda m, i: (np.concatenate([m, i], 1), np.concatenate((m, [1]), None), np.concat(m), np.append(m, i, 0)),
    lambda v, w: (np.stack([v, w], -1), np.vstack([v, w]), np.hstack([v, 1]), np.dstack([v, w]), np.column_stack([v, w])),
    lambda m, v: (np.block([[m, m], [v, v]]), np.block([v, 1]), np.unstack(m, axis=1)),
    lambda t: (np.split(t, 2), np.array_split(t, 2, 1), np.hsplit(t, [1]), np.vsplit(t, 2), np.dsplit(t, 2)),
    lambda v, m, j: (np.insert(v, 1, 5), np.insert(m, [1, 3], v, 0), np.delete(m, [0, 2], 1), np.delete(v, j)),
    lambda v, w: (np.meshgrid(v, w[:3]), np.meshgrid(v, w, indexing="ij", sparse=True)),
    lambda m: [np.pad(m, ((1, 2), (3, 0)), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")],
    lambda m: [np.pad(m, 2, mode) for mode in ("maximum", "minimum", "mean", "median", "linear_ramp")],
    lambda i, s: (np.pad(i, 1, constant_values=s), np.pad(i, 1, constant_values=((1, 2), (3, 4)))),
    lambda m, t, b: (np.tril(m), np.triu(t, 1), np.tril(b, -1), np.triu(m[0])),
    lambda m, k: (np.take(m, k), np.take(m, k * 3, 1, mode="wrap"), m.take(k * 3, 0, mode="clip"), np.take([5, 6, 7, 8], k)),
    lambda m: (np.take_along_axis(m, np.argsort(m, 1), 1), np.compress([1, 0, 1], m, 0), m.take(3)),
    lambda m: np.put_along_axis(m, m.argmax(1, keepdims=True), 0, 1),
    lambda m, k: (np.put(m, k, [1, 2]), np.fill_diagonal(m, 7)),
    lambda m, f, b: (np.putmask(m, b, m**2), np.place(f, b, [1, 2, 3])),
    lambda m, i, b: (np.where(b, m, 0), np.where(i, i, 0.5), np.where(b, 1, 0), np.where(m[0, 0] > 0, 1.0, i[0, 0])),
    lambda f, k: (np.select([f < -1, f > 0], [f, 2], 9), np.choose(k % 3, [f[0], f[1], 5])),
    lambda v: np.piecewise(v, [v < -0.2, v > 0.5], [lambda x: -x, 3, np.exp]),
    lambda m, k: (np.unravel_index(m.argmax(), m.shape), np.ravel_multi_index((k, k), (4, 5), order="F")),
    lambda m, t: (np.apply_along_axis(lambda row: row[:2] * row.sum(), 0, m), np.apply_over_axes(np.sum, t, [0, 2])),
    lambda m, k: (m[np.ix_(k, k)], [value * sum(index) for index, value in np.ndenumerate(m[:2, :2])]),
    lambda m, v: (m[np.nonzero(m > 0)].sum(), m[np.where(v[:4] > 0)[0], :].mean(0), v[np.flatnonzero(v > 0)].min()),
    lambda m, fortran: ((m.T * 2).ravel("K"), (fortran + 1).ravel("A"), (fortran + m).ravel("K"), -m.T[None]),
    lambda m, j: (np.roll(m, j), np.roll(m, (j, 1), 1), np.roll(m, 0, 0), np.fromiter((x * 2 for x in m[0]), "f4")),
    lambda b, u: (np.packbits(b), np.packbits(u, 0, "little"), np.unpackbits(u), np.unpackbits(u, 0)),
    # Reductions
    lambda u, b, h: (np.sum(u), b.sum(0), np.sum(h, (0, 1), "f4"), np.prod(u[:, :2], 1), np.sum([h[0, 0], 1])),
    lambda m, b: (m.sum(1, where=b, initial=2), np.max(m, 0, where=b, initial=-1), m.prod(keepdims=True)),
    lambda n, z, b: (np.min(n, 0), np.amax(n, 1), np.amin(b), z.max(1), z.argmin(), np.ptp(n, 0)),
    lambda e: (e.sum(1), e.prod(), e.max(0), e.max(1, initial=3), e.all(1), e.cumsum(1), e @ e.T, e.mean(1)),
    lambda m, b: (np.all(m > -1, 1), np.any(b), np.any(m, (0, 1), keepdims=True), np.count_nonzero(b, 0)),
    lambda n, i: (np.argmax(n, 0), np.argmin(i), i.argmax(keepdims=True), np.nanargmax(n, 0), np.nanargmin(n)),
    lambda u, m, b: (np.cumsum(u), np.cumprod(m, 1), b.cumsum(0), u.cumsum(1, "u1"), np.nancumsum(m), np.nancumprod(m, 0)),
    lambda m: (np.cumulative_sum(m, axis=1, include_initial=True), np.cumulative_prod(m[0])),
    lambda i, h, z, b: (np.mean(i), np.mean(h, 0), z.mean(1, keepdims=True), np.mean(i, 1, where=b), i.mean(dtype="i4")),
    lambda i, f, z, b: (np.var(i, 0), np.std(f, ddof=1), z.var(1), np.std(f, 1, where=b), np.var(f, correction=1), b.std()),
    lambda n: (np.nansum(n, 0), np.nanprod(n, 1), np.nanmax(n, 1), np.nanmin(n), np.nanmean(n, 1)),
    lambda n, i: (np.nanvar(n, 0), np.nanstd(n, 1, ddof=1), np.nanmean(i), np.nanmax(i, 0), np.nanstd(i)),
    lambda m, w: (np.average(m), np.average(m, 1, w), np.average(w, weights=w, returned=True)),
    lambda t, i, n: (np.median(t, (0, 2)), np.median(i), np.median(n, 0, keepdims=True), np.nanmedian(n, 1), np.median(t, 1)),
    lambda f, i, s: (np.quantile(f, 0.3), np.quantile(f, [0, 0.5, 1], 1), np.percentile(i, 40, 0, keepdims=True), np.quantile(f, s / 2)),
    lambda n: (np.nanquantile(n[[0, 1, 3]], [0.2, 0.9], 1), np.nanpercentile(n[0], 50), np.nanmedian(n[0] + 1j), np.quantile(n[[0, 3]], 0.5, 0)),
    lambda i: [np.quantile(i, [0.1, 0.6], 1, method=x) for x in ("lower", "higher", "nearest", "midpoint", "hazen", "weibull")],
    lambda m, v, w: (np.cov(m), np.cov(m, rowvar=False, bias=True), np.cov(v, w), np.corrcoef(m), np.corrcoef(v, w)),
    lambda v, i: (np.add.outer(v, i), np.subtract.reduce(i, 1), np.maximum.accumulate(v), np.logaddexp.reduce(v)),
    lambda i, b: (np.bitwise_and.reduce(i, None), np.logical_xor.accumulate(b), np.gcd.reduce(i), np.fmax.accumulate(i / 2, 1)),
    lambda m: np.add.reduceat(m, [0, 4, 1], 1),
    lambda v, w, k: (np.add.at(v, k, w), np.maximum.at(w, k, v), np.subtract.at(k, [0, 0], 2), np.multiply.at(v, k, 2)),
    lambda m, f: (np.maximum.reduce([m, f]), np.multiply.outer([m[0, 0], 1], [1, 2]), np.mean(f, 0, out=m[0])),
    lambda m, s: (np.cov(m, aweights=np.arange(6.0)), np.geomspace(-1, -s, 4), np.cross(m[0, :3], [m[1, 1], 0, 1])),
    # Sorting and counting
    lambda n, z, i: (np.sort(n, 0), np.sort(z), np.argsort(i, None, stable=True), np.lexsort(i[:2]), i.sort()),
    lambda v: (np.partition(v, 2)[2], np.argpartition(v, -2)[-2]),
    lambda long, v, k: (np.searchsorted(np.sort(long), v), np.searchsorted(np.sort(k), k, "right"), np.searchsorted([0, 1], v[0])),
    lambda long: [np.searchsorted(np.sort(long[:size]), long, side) for size in (33, 64, 101) for side in ("left", "right")],
    lambda v, i, k: (np.digitize(v, [-1, 0, 1]), np.digitize(k, [3, 1], True), np.isin(i, k), np.isin(k, np.arange(2, 50), invert=True)),
    lambda k, v: (np.bincount(k, minlength=5), np.bincount([0, 2, 2, 1, 0, 0], v)),
    lambda long, f, i: (np.histogram(long), np.histogram(f, 3, weights=f), np.histogram(i, 4, (-5, 5), True), np.histogram(i * 0)),
    lambda long, k: (np.histogram(long, [-1, 0, 2]), np.histogram_bin_edges(long, 50), np.histogram(k, 3, weights=k)),
    lambda m: (np.histogram2d(m[0], m[1], (2, 3)), np.histogramdd(m.T, 2, [(-1, 1)] * 4, True)),
    # Products
    lambda m, v, t: (m @ v, v @ m.T, v @ v, t @ m, np.matmul(t[:, None], t.mT), m.T @ t[:1].mT),
    lambda i, b, f: (i @ i.T, b @ b.T, np.dot(i, f.T), np.dot(f, 2), np.inner(f, f), np.outer(i[0], f), np.kron(i, b)),
    lambda t, z: (np.dot(t, t.mT), np.tensordot(t, t, 3), np.tensordot(t, t, ([0, 2], [0, 2])), np.vdot(z, z.T)),
    lambda z: (np.vecdot(z, z[0]), np.vecdot(z, z, axis=0), np.matvec(z, z), np.vecmat(z[0], z)),
    lambda t, z: (np.einsum("ijk,ilk->jl", t, t), np.einsum("ii", z), np.einsum("ii->i", z), np.einsum("...k,kl", t, z)),
    lambda m, v, i: (np.einsum("ij,j,kj,k->i", m, v, i, m[:, 0], optimize=True), np.einsum(m, [0, 1], [1]), np.einsum("ij,ij->ij", i, i[:1])),
    lambda m: (np.cross(m[:, :3], m[0, 3:]), la.cross(m[:, :3], m[:, 3:])),
    lambda long, z, i: [f(*pair, mode) for f in (np.convolve, np.correlate) for mode in ("full", "same", "valid")
                        for pair in ((long, z[0]), (z[0], long), (i[0], i[1, :3]), (i[0, :3], i[1]))],
    # Numerical
    lambda f, u, s: (np.clip(f, -1, 0.5), np.clip(u, -5, 100), f.clip(max=s), np.clip(u, 2.5, None), np.clip(0.5, f, 1)),
    lambda m, i, z: (np.round(m, 2), np.around(i * 7, -1), np.round(z, 1), np.fix(m * 3), m[0, 0].round(), round(m[0, 0] * 9)),
    lambda n, z: (np.nan_to_num(n), np.nan_to_num(-n, nan=1, neginf=-9), np.nan_to_num(z), np.isposinf(n), np.isneginf(-n)),
    lambda n, i: (np.isclose(n, n.T), np.isclose(i, 3, atol=2), np.allclose(n, n, equal_nan=True), np.array_equal(n, n)),
    lambda z, v: (np.real(z), np.imag(z), np.imag(v), np.angle(z, True), np.isreal(z), np.iscomplex(z), np.sinc(v)),
    lambda s, w: (np.linspace(0, s, 5), np.linspace(w, 9, 4, False, True, axis=1), np.linspace(s, 9, 3, dtype=int), np.logspace(0, s, 3)),
    lambda long, v, w: (np.interp(long, np.sort(v), w), np.interp(v[0], [0, 1], [2, 3j], -1, 9), np.interp(long, v, w, period=2)),
    lambda m, b, v: (np.diff(m, 2), np.diff(b, axis=0), np.diff(v, prepend=0), np.ediff1d(m, 1), np.unwrap(v * 9)),
    lambda m, i, s: (np.gradient(m), np.gradient(i, s, axis=1, edge_order=2), np.trapezoid(m, m[0]), np.trapezoid(i, dx=s)),
    lambda m, w: [np.gradient(m, 2, np.cumsum(w, dtype=float), edge_order=order) for order in (1, 2)],
    lambda v, w: (np.polyval(v, w), np.polyval([1, 2], w[0]), np.vander(w, 3), np.polyfit(v, w, 2), np.polyder(v), np.polyadd(v, w[:2]), np.polysub(v, w)),
    # Linear algebra
    lambda spd, m, z: (la.solve(spd, m), la.solve(z, m[:, 0]), la.inv(spd), la.inv(z), la.solve(m[:, :4], spd)),
    lambda spd, z, i: (la.det(spd), la.slogdet(z), la.det(i[:, :4]), la.slogdet(z * 0), la.matrix_power(spd, -2), la.matrix_power(i[:, :4], 5)),
    lambda spd, hermitian: (la.cholesky(spd), la.cholesky(hermitian, upper=True), la.eigvalsh(spd), abs(la.eigh(hermitian, "U").eigenvectors)),
    lambda m, z: (la.qr(m), la.qr(m.T, "complete"), la.qr(z, "r"), la.svdvals(m), abs(la.svd(z).U), abs(la.svd(m, False).Vh)),
    lambda m, z, v: (la.pinv(m), la.pinv(z), la.matrix_rank(np.outer(v, v)), la.cond(z), la.lstsq(m, v[:4]), la.lstsq(m.T, v)[::2]),
    lambda m, z: [la.norm(x, order) for x in (m, z) for order in (None, "fro", "nuc", 1, -1, 2, np.inf)],
    lambda i, f: [la.norm(x, order, 1, True) for x in (i, f) for order in (None, 0, 1, 3, -np.inf)],
    lambda t, m: (la.vector_norm(t, axis=(0, 2)), la.matrix_norm(t), la.multi_dot([m, m.T, m, m[0]]), la.outer(m[0], m[1]), la.trace(t)),
    lambda t: (la.diagonal(t), la.matmul(t, la.matrix_transpose(t)), la.tensordot(t, t, axes=3), la.vecdot(t, t)),
    lambda z: (la.tensorinv(z.reshape(4, 2, 2), 1), la.tensorsolve(z.reshape(4, 2, 2), z[0])),
    lambda f: [g(np.diag(abs(f[0])) + 999) for g in (la.inv, la.det, la.slogdet, la.cholesky, la.qr, la.eigvalsh, la.svdvals)],
    # Fourier transforms
    lambda f, z, i: (fft.fft(f), fft.ifft(z, 7, 0, "ortho"), fft.rfft(i, 5, norm="forward"), fft.irfft(z), fft.irfft(z, 9)),
    lambda t, z: (fft.fft2(t), fft.ifft2(z, norm="forward"), fft.rfft2(t, (4, 3)), fft.irfft2(z), fft.hfft(z), fft.ihfft(t, norm="ortho")),
    lambda t: (fft.fftn(t), fft.ifftn(t, axes=(0, 2)), fft.irfftn(fft.rfftn(t), t.shape, (0, 1, 2)), fft.fftshift(t), fft.ifftshift(t, 1)),
    lambda s: (fft.fftfreq(7, s), fft.rfftfreq(8, s)),
]
# fmt: on


def _arguments(case):
    return [ARRAYS[name] for name in inspect.signature(case).parameters]


def _line(case):
    return f"line{case.__code__.co_firstlineno}"


@pytest.mark.parametrize("case", CASES, ids=_line)
@pytest.mark.parametrize("executor", ["reference", pytest.param("xla", marks=pytest.mark.slow)])
def test_function_matches_numpy(case, executor):
    check(case, *_arguments(case), executors=[executor])


def test_every_function_has_a_case():
    source = inspect.getsource(inspect.getmodule(_line))
    names = {name_of(f) for f in IMPLEMENTATIONS if not isinstance(f, type)}
    assert {name for name in names if name.rpartition(".")[2] not in source} == set()
