"""Resize and Upsample: one axis at a time, with positions and weights worked out beforehand."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from joulewire_protocol.tensors import Array
from joulewire_tracer.onnx.operators.common import along, ints, table, widened
from joulewire_tracer.onnx.registry import Known, Tensor, operator

_Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
_TIE = 1e-6  # onnxruntime's allowance, on positions in float32
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Stretch(NamedTuple):
    axis: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]

    def sources(self, coordinates: _Coordinates, dtype: Any) -> Any:
        """Where in the input each element of the output lies."""
        places, last = table(self.new).astype(dtype), self.old - 1
        if coordinates == "tf_crop_and_resize":
            start, end = self.region
            if self.new == 1:
                return places + (start + end) * last / 2
            return start * last + places * (end - start) * last / (self.new - 1)
        if coordinates == "align_corners":
            return places * last / max(self.new - 1, 1)
        if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and self.new == 1):
            return places / self.scale
        centres = (places + 0.5) / self.scale
        if coordinates == "half_pixel_symmetric":
            centres += (self.old - self.new / self.scale) / 2
        return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5


def cubic_weight(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _nearest(x: Any, axis: int, places: Array) -> Any:
    size = x.shape[axis]
    places = np.clip(places, 0, size - 1).astype(np.int64)
    repeats = len(places) // size
    if not np.array_equal(places, np.arange(size * repeats) // max(repeats, 1)):
        return np.take(x, places, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    copies = np.broadcast_to(np.expand_dims(x, axis + 1), (*before, size, repeats, *after))
    return copies.reshape(*before, len(places), *after)


def _blended(x: Any, axis: int, taps: Array, weights: Array) -> Any:
    taps, weights = np.clip(taps, 0, x.shape[axis] - 1), weights.astype(x.dtype)
    if taps.shape[1] > 4:
        shaped = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        return (np.take(x, taps, axis) * shaped).sum(axis + 1)
    first, *others = (
        np.take(x, tap, axis) * along(weight, axis, x.ndim)
        for tap, weight in zip(taps.T, weights.T, strict=True)
    )
    return sum(others, first)


def _targets(old: list[int], scales: Any, sizes: Any, policy: str) -> tuple[list[int], list[float]]:
    if scales is not None and scales.size:
        if not (scales > 0).all():
            raise ValueError("the scales must be positive")
        # In float32, as the scales are: 10 * 0.7 is meant to be 7.
        return ints(np.floor(np.multiply(old, scales, dtype=np.float32))), scales.tolist()
    if sizes is None or not sizes.size:
        raise ValueError("it has neither scales nor sizes")
    ratios = [new / size if size else 1.0 for new, size in zip(ints(sizes), old, strict=True)]
    if policy == "stretch":
        return ints(sizes), ratios
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(ratio * size + 0.5) for size in old], [ratio] * len(old)


@operator("Resize", folds=False)
def resize(
    x: Tensor,
    roi: Known = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
    opset: int,
) -> Any:
    coordinates = coordinate_transformation_mode
    if opset < 11:
        scales, coordinates = roi, "asymmetric"
    cropping = coordinates == "tf_crop_and_resize"
    chosen = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in chosen]
    regions = roi.reshape(2, -1).T.tolist() if cropping else [(0, 1)] * len(chosen)
    targets = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else widened(x) if x.dtype.kind not in "iu" else x.astype(np.float64)
    outside: Any = []
    for row in sorted(zip(chosen, old, *targets, regions, strict=True), reverse=True):
        stretch = _Stretch(*row)
        if stretch.scale == 1 and tuple(stretch.region) == (0, 1):
            continue
        # A tie goes as float32 rounds it, in onnxruntime and in the frameworks that export.
        places = stretch.sources(coordinates, np.float32 if mode == "nearest" else np.float64)
        if cropping:
            outside.append(along((places < 0) | (places > stretch.old - 1), stretch.axis, x.ndim))
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "floor" if stretch.scale > 1 else "ceil"
            y = _nearest(y, stretch.axis, _ROUNDINGS[rounding](places))
            continue
        shrink = min(stretch.scale, 1) if antialias else 1
        radius = math.ceil((1 if mode == "linear" else 2) / shrink)
        taps = (
            np.floor(places).astype(np.int64)[:, None] + table(2 * radius, len(places)) - radius + 1
        )
        distance = abs(taps - places[:, None]) * shrink
        weights = (
            np.maximum(1 - distance, 0)
            if mode == "linear"
            else cubic_weight(distance, cubic_coeff_a)
        )
        if exclude_outside:
            weights *= (taps >= 0) & (taps < stretch.old)
        y = _blended(y, stretch.axis, taps, weights / weights.sum(1, keepdims=True))
    for mask in outside:
        y = np.where(mask, y.dtype.type(extrapolation_value), y)
    if mode != "nearest" and x.dtype.kind in "iu":
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


@operator("Upsample", folds=False)
def upsample(
    x: Tensor, scales: Known, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Any:
    return resize(x, scales, mode="nearest" if mode == "nearest" else "linear", opset=10)
