"""The normalisations. Variances are taken about the mean, which onnx's definitions do not do."""

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from joulewire_tracer.onnx.operators.common import along, widened
from joulewire_tracer.onnx.operators.pools import pooled
from joulewire_tracer.onnx.operators.windows import Axis
from joulewire_tracer.onnx.ports import DTYPES_BY_CODE
from joulewire_tracer.onnx.registry import Tensor, operator


def _moments(x: Any, axes: Any) -> tuple[Any, Any, Any]:
    """The deviations from the mean, the mean and the variance."""
    mean = np.mean(x, tuple(axes), keepdims=True)
    centred = x - mean
    return centred, mean, np.mean(centred * centred, tuple(axes), keepdims=True)


def _standardised(x: Any, axes: Any, epsilon: float) -> Any:
    centred, _, variance = _moments(x, axes)
    return centred * (1 / np.sqrt(variance + epsilon))


def _from(axis: int, x: Any) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


@operator("LayerNormalization", folds=False)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1, 11, 16] = 1,
) -> Any:
    centred, mean, variance = _moments(widened(x), _from(axis, x))
    inverse = 1 / np.sqrt(variance + epsilon)
    y = centred * inverse * widened(scale)
    y = y if bias is None else y + widened(bias)
    stash = DTYPES_BY_CODE[stash_type]
    return y.astype(x.dtype), mean.astype(stash), inverse.astype(stash)


# The second name is onnxruntime's, which it puts in the default domain.
@operator("RMSNormalization", "SimplifiedLayerNormalization", folds=False)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    x = widened(x)
    inverse = 1 / np.sqrt(np.mean(x * x, _from(axis, x), keepdims=True) + epsilon)
    return (x * inverse * widened(scale)).astype(scale.dtype)


@operator("BatchNormalization", folds=False)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> Any:
    wide, running = widened(x), []
    if training_mode:
        _, *current = _moments(wide, [0, *range(2, x.ndim)])
        for old, new in zip((mean, variance), current, strict=True):
            running.append(
                (widened(old) * momentum + new.ravel() * (1 - momentum)).astype(old.dtype)
            )
        mean, variance = current
    scale, bias, mean, variance = (
        along(each.astype(wide.dtype), 1, x.ndim) for each in (scale, bias, mean, variance)
    )
    y = (wide - mean) * (scale / np.sqrt(variance + epsilon)) + bias
    return y.astype(x.dtype), *running


@operator("InstanceNormalization", wide=True, folds=False)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    y = _standardised(x, range(2, x.ndim), epsilon)
    return y * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("GroupNormalization", wide=True, folds=False)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Any:
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    y = _standardised(groups, range(2, groups.ndim), epsilon)
    # Before opset 21 there is a scale for each group, and from then on for each channel.
    shape = (num_groups, -1, *[1] * (x.ndim - 2))
    return (y * scale.reshape(shape) + bias.reshape(shape)).reshape(x.shape)


@operator("LpNormalization", wide=True, folds=False)
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    norm = np.sum(abs(x) ** p, axis, keepdims=True) ** (1 / p)
    return np.where(norm == 0, 0, x / norm)


@operator("LRN", wide=True, folds=False)
def local_response_normalization(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Any:
    channels = Axis(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2)
    space = [Axis(each, 1, 1, 1, 0, 0) for each in x.shape[2:]]
    return x / (bias + alpha / size * pooled(x * x, [channels, *space], "add")) ** beta
