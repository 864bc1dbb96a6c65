"""Arrays of every dtype and layout, and an exact comparison of two."""

import numpy as np
from hypothesis import strategies as st

from joulewire_protocol.tensors import BFLOAT16, DTYPES


def assert_identical(actual, expected):
    """The same dtype, shape and bits, except that any NaN equals any other."""
    expected = np.asarray(expected)
    native = expected.astype(expected.dtype.newbyteorder("="))
    assert (actual.dtype, actual.shape) == (native.dtype, native.shape)
    assert repr(actual.tolist()) == repr(native.tolist())


@st.composite
def arrays(draw, dtypes=tuple(DTYPES)):
    """Random bits, seen through random slices, transposes, broadcasts and byte orders."""
    dtype = DTYPES[draw(st.sampled_from(dtypes))]
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    skip = draw(st.sampled_from([0, 0, 1]))  # an unaligned start
    size = int(np.prod(shape)) * dtype.itemsize + skip
    raw = random.integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    if dtype != BFLOAT16 and draw(st.booleans()):
        dtype = dtype.newbyteorder()
    array = raw[skip:].view(dtype).reshape(shape)
    steps = [draw(st.sampled_from([1, 1, -1, 2, -2])) for _ in shape]
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    if draw(st.booleans()):
        array = np.broadcast_to(array, (draw(st.integers(0, 3)), *array.shape))
    return array.transpose(draw(st.permutations(range(array.ndim))))
