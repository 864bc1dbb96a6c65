"""A model's constant tensors: aligned, read-only, and hashed at most once."""

import weakref
from collections.abc import Sequence
from math import prod

import numpy as np
import onnx

from joulewire_protocol.buffers import aligned_bytes
from joulewire_protocol.codecs.message import over_limit
from joulewire_protocol.errors import PayloadError
from joulewire_protocol.graph import Captured
from joulewire_protocol.tensors import Array, Dtype
from joulewire_tracer.onnx.ports import DTYPES_BY_CODE
from joulewire_tracer.onnx.registry import MAX_FOLDED

_MAX_SETTING = 64  # elements: a scale or a bound for each axis


def is_weight(array: Array) -> bool:
    """Whether a model's constant is kept out of folding, which would copy it for each shape."""
    return array.size > (MAX_FOLDED if array.dtype in (np.int64, np.bool_) else _MAX_SETTING)


def _aligned(dtype: Dtype, shape: Sequence[int]) -> Array:
    return aligned_bytes(prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _frozen_copy(array: Array) -> Array:
    copy = _aligned(array.dtype, array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


class Weights:
    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes, self._total_bytes = memory_bytes, 0
        self._own: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._digests: dict[int, tuple[Captured, Array]] = {}
        self._by_digest: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def __contains__(self, array: Array) -> bool:
        return id(array) in self._own

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            array = onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError) as error:
            raise PayloadError(
                f"the ONNX model is damaged: tensor {tensor.name!r:.80} does not hold the "
                f"{list(tensor.dims[:16])} elements that it declares ({error})"
            ) from None
        self._charge(array.nbytes)
        return self._keep(_frozen_copy(array))

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        dtype = DTYPES_BY_CODE[tensor.values.data_type]
        self._charge(abs(prod(tensor.dims)) * dtype.itemsize)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        array = _aligned(dtype, tensor.dims)
        array[...] = 0
        if indices.ndim == 1:
            array.reshape(-1)[indices] = values
        else:
            array[tuple(indices.T)] = values
        array.flags.writeable = False
        return self._keep(array)

    def _charge(self, size_bytes: int) -> None:
        self._total_bytes += size_bytes
        if self._total_bytes > self._memory_bytes:
            subject = "the size of the model's weights"
            raise over_limit(subject, self._total_bytes, "memory_bytes", self._memory_bytes)

    def _keep(self, array: Array) -> Array:
        self._own[id(array)] = array
        return array

    def captured(self, array: Array) -> tuple[Captured, Array]:
        """The digest of a graph's constant, and the one array that has it."""
        if id(array) in self._digests:
            captured = self._digests[id(array)][0]
        else:
            captured = Captured.of(array)
            if array in self:
                self._digests[id(array)] = captured, array  # held, so that its id is not reused
        held = self._by_digest.get(captured.digest)
        if held is None:
            held = array if array in self else _frozen_copy(array)
            self._by_digest[captured.digest] = held
        return captured, held
