"""How a window slides over the last axes of `[batch, channels, *space]`."""

from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from joulewire_tracer.onnx.operators.common import table

Sizes = list[int] | None


class Window(TypedDict, total=False):
    auto_pad: Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
    dilations: Sizes
    pads: Sizes
    strides: Sizes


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


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return low, total - low


def declared(space: Any, window: Any, attributes: Window) -> list[Axis]:
    rank = len(space)
    pads = attributes.get("pads") or [0] * 2 * rank
    strides, dilations = attributes.get("strides"), attributes.get("dilations")
    ones = [1] * rank
    columns = (space, window, strides or ones, dilations or ones, pads[:rank], pads[rank:])
    if not rank or any(len(column) != rank for column in columns):
        raise ValueError(
            f"the window has {len(window)} axes, and the input {rank} after its channels"
        )
    return [Axis(*row) for row in zip(*columns, strict=True)]


def sliding(space: Any, window: Any, attributes: Window, ceil_mode: int = 0) -> list[Axis]:
    """The declared axes, with the padding that `auto_pad` and `ceil_mode` ask for."""
    auto_pad, settled = attributes.get("auto_pad", ""), []
    for axis in declared(space, window, attributes):
        if auto_pad.startswith("SAME"):
            covered = (-(-axis.size // axis.stride) - 1) * axis.stride + axis.reach
            low, high = halves(max(covered - axis.size, 0), auto_pad)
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
