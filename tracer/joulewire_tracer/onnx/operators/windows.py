"""Convolutions and pools: the operators that slide a window over `[batch, channels, *space]`."""

from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from joulewire_protocol.errors import UnsupportedError
from joulewire_protocol.graph import Convolution, ReduceWindow
from joulewire_tracer.numpy.array import fresh, lift
from joulewire_tracer.numpy.reductions import extreme
from joulewire_tracer.onnx.operators.common import along, arange, ints, padded, table
from joulewire_tracer.onnx.registry import Known, Tensor, operator
from joulewire_tracer.values import emit

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = list[int] | None

_MAX_SEARCHED_WINDOW = 1024  # elements; each is a few nodes


class Axis(NamedTuple):
    """How a window slides along one axis. `overhang` is what `ceil_mode` adds past the pads."""

    size: int
    window: int
    stride: int
    dilation: int
    low: int
    high: int
    overhang: int = 0

    @property
    def reach(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        return self.low + self.size + self.high + self.overhang - self.reach

    def places(self) -> Any:
        """The index of each element of each window, which is outside `size` in the padding."""
        starts = table(self.slack // self.stride + 1, self.window) * self.stride - self.low
        return starts[:, None] + np.arange(self.window) * self.dilation


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return low, total - low


def _declared(space: Any, window: Any, strides: Sizes, dilations: Sizes, pads: Sizes) -> list[Axis]:
    rank = len(space)
    pads = pads or [0] * 2 * rank
    columns = (
        space,
        window,
        strides or [1] * rank,
        dilations or [1] * rank,
        pads[:rank],
        pads[rank:],
    )
    if not rank or any(len(column) != rank for column in columns):
        raise ValueError(
            f"the window has {len(window)} axes, and the input {rank} after its channels"
        )
    return [Axis(*row) for row in zip(*columns, strict=True)]


def _sliding(axes: list[Axis], auto_pad: str, ceil_mode: int = 0) -> list[Axis]:
    settled = []
    for axis in axes:
        if auto_pad.startswith("SAME"):
            covered = (-(-axis.size // axis.stride) - 1) * axis.stride + axis.reach
            low, high = _halves(max(covered - axis.size, 0), auto_pad)
            axis = axis._replace(low=low, high=high)
        elif auto_pad == "VALID":
            axis = axis._replace(low=0, high=0)
        overhang = -axis.slack % axis.stride
        if ceil_mode and axis.slack + overhang < axis.low + axis.size:  # else it holds only padding
            axis = axis._replace(overhang=overhang)
        if axis.slack < 0:
            raise ValueError(f"a window of {axis.reach} does not fit in an axis of {axis.size}")
        settled.append(axis)
    return settled


def _convolved(x: Any, w: Any, axes: list[Axis], groups: int) -> Any:
    _, _, strides, dilations, low, high, _ = zip(*axes, strict=True)
    if x.shape[1] != w.shape[1] * groups:
        raise ValueError(f"the input has {x.shape[1]} channels, not {w.shape[1] * groups}")
    layout = {"strides": strides, "dilations": dilations, "low": low, "high": high}
    return fresh(emit(Convolution, [lift(x), lift(w)], groups=groups, **layout)[0])


@operator("Conv", folds=False)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    axes = _sliding(_declared(x.shape[2:], w.shape[2:], strides, dilations, pads), auto_pad)
    y = _convolved(x, w, axes, group)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _spread(x: Any, w: Any, axes: list[Axis], groups: int) -> Any:
    """The whole transposed convolution, with one ordinary filter for each phase of the strides.

    Putting zeros between the input's elements instead would multiply the work by the strides.
    """
    rank, strides = len(axes), [axis.stride for axis in axes]
    taps = [-(-axis.reach // axis.stride) for axis in axes]
    spare = [-axis.reach % axis.stride for axis in axes]
    w = padded(w, [0] * rank, spare, interior=[axis.dilation - 1 for axis in axes])
    channels, features = w.shape[0] // groups, w.shape[1] * groups
    w = w.reshape(groups, channels, w.shape[1], *np.column_stack([taps, strides]).ravel())
    w = w.transpose(0, 2, *range(4, w.ndim, 2), 1, *range(3, w.ndim, 2))
    w = np.flip(w.reshape(-1, channels, *taps), tuple(range(2, 2 + rank)))
    full = [Axis(a.size, n, 1, 1, n - 1, n - 1) for a, n in zip(axes, taps, strict=True)]
    y = _convolved(x, w, full, groups)
    space = y.shape[2:]
    y = y.reshape(len(y), features, *strides, *space)
    y = y.transpose(0, 1, *(2 + i + shift for i in range(rank) for shift in (rank, 0)))
    return y.reshape(len(y), features, *np.multiply(space, strides))


@operator("ConvTranspose", folds=False)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    axes = _declared(x.shape[2:], w.shape[2:], strides, dilations, pads)
    y = _spread(x, w, axes, group)
    before, after = [], []
    for i, axis in enumerate(axes):
        whole = (axis.size - 1) * axis.stride + axis.reach + (output_padding or [0] * len(axes))[i]
        if output_shape:
            size = output_shape[i - len(axes)]
            low, _ = _halves(max(whole - size, 0), auto_pad)
        elif auto_pad.startswith("SAME"):
            size = min(axis.size * axis.stride, whole)
            low, _ = _halves(whole - size, auto_pad)
        else:
            size, low = whole - axis.low - axis.high, axis.low
        before.append(-low)
        after.append(low + size - y.shape[2 + i])
    y = padded(y, before, after)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _framed(x: Any, axes: list[Axis], fill: Any) -> Any:
    return padded(x, [a.low for a in axes], [a.high + a.overhang for a in axes], fill)


def pooled(x: Any, axes: list[Axis], combine: Literal["add", "maximum"]) -> Any:
    fill = 0 if combine == "add" else extreme(x.dtype, highest=False)
    whole = [Axis(size, 1, 1, 1, 0, 0) for size in x.shape[: x.ndim - len(axes)]]
    _, window, strides, dilations, *_ = zip(*whole, *axes, strict=True)
    layout = {"window": window, "strides": strides, "dilations": dilations}
    return fresh(emit(ReduceWindow, [lift(_framed(x, axes, fill))], combine=combine, **layout)[0])


def _first_places(x: Any, peaks: Any, axes: list[Axis], column_major: int) -> Any:
    """The flat index in `x` of the first maximum of each window."""
    window = [axis.window for axis in axes]
    if prod(window) > _MAX_SEARCHED_WINDOW:
        raise UnsupportedError(f"indices need a window of at most {_MAX_SEARCHED_WINDOW} elements")
    places = arange(x.size).reshape(x.shape)
    if column_major:
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1])
        places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values, places = _framed(x, axes, 0), _framed(places, axes, -1)
    found: Any = -1
    for offsets in reversed(list(np.ndindex(*window))):
        starts = [offset * axis.dilation for offset, axis in zip(offsets, axes, strict=True)]
        key = (
            ...,
            *(slice(s, s + a.slack + 1, a.stride) for s, a in zip(starts, axes, strict=True)),
        )
        hit = (values[key] == peaks) | (values[key] != values[key])
        found = np.where(hit & (places[key] >= 0), places[key], found)
    return found


@operator("MaxPool", folds=False)
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    kernel_shape: list[int],
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    output_count: int,
) -> Any:
    axes = _sliding(
        _declared(x.shape[2:], kernel_shape, strides, dilations, pads), auto_pad, ceil_mode
    )
    peaks = pooled(x, axes, "maximum")
    return (peaks, _first_places(x, peaks, axes, storage_order)) if output_count > 1 else peaks


@operator("AveragePool", wide=True, folds=False)
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    kernel_shape: list[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    axes = _sliding(
        _declared(x.shape[2:], kernel_shape, strides, dilations, pads), auto_pad, ceil_mode
    )
    if count_include_pad and any(axis.overhang and axis.dilation > 1 for axis in axes):
        raise UnsupportedError(
            "onnx and onnxruntime count a dilated window past the pads differently"
        )
    counts: Any = 1
    for place, axis in enumerate(axes, 2):
        first, end = (-axis.low, axis.size + axis.high) if count_include_pad else (0, axis.size)
        inside = ((axis.places() >= first) & (axis.places() < end)).sum(1)
        counts = counts * fresh(lift(along(inside, place, x.ndim), x.dtype))
    return pooled(x, axes, "add") / counts


@operator("LpPool", wide=True, folds=False)
def lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    kernel_shape: list[int],
    p: int = 2,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    axes = _sliding(
        _declared(x.shape[2:], kernel_shape, strides, dilations, pads), auto_pad, ceil_mode
    )
    return pooled(abs(x) ** p, axes, "add") ** (1 / p)


@operator("GlobalAveragePool", wide=True, folds=False)
def global_average_pool(x: Tensor) -> Any:
    return np.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool", folds=False)
def global_max_pool(x: Tensor) -> Any:
    return np.max(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool", wide=True, folds=False)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Any:
    return np.sum(abs(x) ** p, tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@operator("MaxUnpool", folds=False)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Known = None,
    *,
    kernel_shape: list[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    axes = _declared(x.shape[2:], kernel_shape, strides, None, pads)
    shape = [*x.shape[:2], *((a.size - 1) * a.stride + a.window - a.low - a.high for a in axes)]
    if output_shape is not None and ints(output_shape) != shape:
        raise UnsupportedError(
            "onnx and onnxruntime read the indices of a larger output differently"
        )
    flat = np.zeros_like(x, shape=prod(shape))
    flat[indices] = x
    return flat.reshape(shape)


@operator("Col2Im", folds=False)
def col2im(
    x: Tensor,
    image_shape: Known,
    block_shape: Known,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    axes = _sliding(_declared(ints(image_shape), ints(block_shape), strides, dilations, pads), "")
    rank, window = len(axes), [axis.window for axis in axes]
    key = []
    for i, axis in enumerate(axes):
        places = axis.places().T + axis.low
        key.append(np.expand_dims(places, [k for k in range(2 * rank) if k % rank != i]))
    x = x.reshape(len(x), x.shape[1] // prod(window), *np.broadcast_shapes(*(k.shape for k in key)))
    image = np.zeros_like(x, shape=(*x.shape[:2], *(a.low + a.size + a.high for a in axes)))
    np.add.at(image, (slice(None), slice(None), *key), x)
    return padded(image, [-axis.low for axis in axes], [-axis.high for axis in axes])
