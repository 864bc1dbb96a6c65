"""Sequences and optionals inside a model, as Python lists and None. They never reach the graph."""

from typing import Any

import numpy as np

from joulewire_tracer.onnx.operators.common import ints, table
from joulewire_tracer.onnx.operators.shapes import pieces
from joulewire_tracer.onnx.registry import Known, Tensor, Typed, operator


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Any:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> Any:
    return list(tensors)


@operator("SequenceLength")
def sequence_length(sequence: Typed) -> Any:
    return np.int64(len(sequence))


@operator("SequenceAt")
def sequence_at(sequence: Tensor, position: Known) -> Any:
    return sequence[position.item()]


@operator("SequenceInsert")
def sequence_insert(sequence: Tensor, tensor: Tensor, position: Known = None) -> Any:
    place = len(sequence) if position is None else position.item()
    if abs(place) > len(sequence):
        raise IndexError(f"position {place} is outside the sequence")
    return [*sequence[:place], tensor, *sequence[place:]]


@operator("SequenceErase")
def sequence_erase(sequence: Tensor, position: Known = None) -> Any:
    remaining = list(sequence)
    del remaining[-1 if position is None else position.item()]
    return remaining


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: int = 0) -> Any:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Known = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if split is not None and split.ndim:
        return pieces(x, ints(split), axis)
    length, each = x.shape[axis], 1 if split is None else split.item()
    starts = table(-(-length // each), 64) * each  # a piece costs far more than a position
    parts = pieces(x, ints(np.minimum(each, length - starts)), axis)
    return parts if keepdims or split is not None else [np.squeeze(part, axis) for part in parts]


@operator("Optional", "OptionalGetElement")
def optional(item: Tensor = None) -> Any:
    return item


@operator("OptionalHasElement")
def optional_has_element(item: Typed = None) -> Any:
    return np.bool_(item is not None)
