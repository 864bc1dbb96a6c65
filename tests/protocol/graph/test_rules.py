"""Each constraint of each type rule, broken once. The executors' table has what they accept."""

import re

import pytest

from joulewire_protocol.errors import GraphError
from joulewire_protocol.graph import Graph
from joulewire_protocol.tensors import DTYPES, TensorType

_DTYPES = {
    "b": "bool",
    "c": "complex64",
    "f": "float32",
    "h": "float16",
    "i": "int64",
    "u": "uint8",
}

FIRST, SECOND, NOTHING = {"outputs": [0]}, {"outputs": [1]}, {"outputs": []}
DOT = {"lhs_contracting_dims": [0], "rhs_contracting_dims": [0]}
CONV = {"strides": [1], "dilations": [1], "low": [0], "high": [0]}
WINDOW = {"combine": "add", "window": [2], "strides": [1], "dilations": [1]}
PAD = {"low": [0], "high": [0], "interior": [0]}
AT = {"starts": [1], "strides": [2]}
ONE, TWO = {"dimensions": [0]}, {"dimensions": [0, 1]}
SCAN = {"body": FIRST, "length": 2, "carry_count": 1}

# An operand is a dtype's letter and a shape: "f2x3" is float32[2, 3].
BROKEN = [
    ("add", "f2", {}, "takes 2 operands, not 1"),
    ("add", "f2 f3", {}, "one dtype and shape"),
    ("add", "f2 h2", {}, "one dtype and shape"),
    ("add", "b2 b2", {}, "must be signed or unsigned or float or complex"),
    ("sine", "i2", {}, "must be float or complex"),
    ("complex", "h2 h2", {}, "must be float32 or float64"),
    ("compare", "f2 f", {"direction": "EQ"}, "one dtype and shape"),
    ("compare", "c c", {"direction": "LT"}, "dtype must be"),
    ("select", "b2 f2 i2", {}, "both choices"),
    ("select", "b f2 f2", {}, "predicate must be bool, with the choices' shape"),
    ("convert", "c", {"dtype": "float32"}, "needs `real`"),
    ("bitcast_convert", "f", {"dtype": "int64"}, "one width"),
    ("bitcast_convert", "b", {"dtype": "uint8"}, "dtype must be"),
    ("bitcast_convert", "u", {"dtype": "bool"}, "dtype must be"),
    ("constant", "", {"dtype": "uint8", "value": 256}, "uint8 cannot hold 256"),
    ("constant", "", {"dtype": "int8", "value": 1.5}, "cannot hold"),
    ("constant", "", {"dtype": "bool", "value": 1}, "cannot hold"),
    ("constant", "", {"dtype": "float32", "value": [1.0, 2.0]}, "cannot hold"),
    ("constant", "", {"dtype": "int8", "value": 1, "shape": [2**32, 2**32]}, "too large"),
    ("constant", "", {"dtype": "int8", "value": 1, "shape": [1] * 65}, "too large"),
    ("iota", "", {"dtype": "float32", "shape": [2]}, "must be signed or unsigned"),
    ("iota", "", {"dtype": "int8", "shape": []}, "out of range for rank 0"),
    ("iota", "", {"dtype": "int8", "shape": [129]}, "hold the last index"),
    ("broadcast_in_dim", "f2", {"shape": [2, 2], **TWO}, "must have 1 entries, not 2"),
    ("broadcast_in_dim", "f2", {"shape": [], **ONE}, "out of range"),
    ("broadcast_in_dim", "f2x2", {"shape": [2, 2], "dimensions": [1, 0]}, "must increase"),
    ("broadcast_in_dim", "f2", {"shape": [4], **ONE}, "keep its size"),
    ("reshape", "f2", {"shape": [3]}, "number of elements"),
    ("transpose", "f2x2", {"permutation": [0]}, "must have 2 entries"),
    ("transpose", "f2x2", {"permutation": [0, 0]}, "names an axis twice"),
    ("reverse", "f", ONE, "out of range"),
    ("slice", "f2", {**AT, "limits": []}, "limits must have 1 entries"),
    ("slice", "f2", {**AT, "limits": [3]}, "start <= limit <= size"),
    ("slice", "f2", {**AT, "limits": [0]}, "start <= limit <= size"),
    ("update_slice", "f4 i1", AT, "operand's dtype and rank"),
    ("update_slice", "f4x4 f1x1", AT, "starts must have 2 entries"),
    ("update_slice", "f3 f2", AT, "within the operand"),
    ("dynamic_slice", "", {"sizes": []}, "an operand and its starts"),
    ("dynamic_slice", "f2", {"sizes": [1]}, "starts must have 1 entries"),
    ("dynamic_slice", "f2 u", {"sizes": [1]}, "0-d int64"),
    ("dynamic_slice", "f2 i", {"sizes": [3]}, "must fit"),
    ("dynamic_update_slice", "f2", {}, "an update and its starts"),
    ("dynamic_update_slice", "f2 f i", {}, "dtype and rank"),
    ("dynamic_update_slice", "f2 f3 i", {}, "must fit"),
    ("concatenate", "", {"dimension": 0}, "at least one"),
    ("concatenate", "f f", {"dimension": 0}, "out of range"),
    ("concatenate", "f2x2 f2x3", {"dimension": 0}, "differ only"),
    ("pad", "f2 f1", PAD, "value must be 0-d"),
    ("pad", "f2x2 f", PAD, "low must have 2 entries"),
    ("gather", "f2", ONE, "an operand and its indices"),
    ("gather", "f2x2 i", TWO, "one index array for each"),
    ("gather", "f i", ONE, "out of range"),
    ("gather", "f2x2 i1 i2", TWO, "int64, of one shape"),
    ("gather", "f0 i1", ONE, "empty axis"),
    ("scatter", "f2 f", ONE, "updates and their indices"),
    ("scatter", "b2 b i", {**ONE, "combine": "add"}, "dtype must be"),
    ("scatter", "f2 f i3", ONE, "updates must be float32[3]"),
    ("reduce", "f2", {**ONE, "combine": "xor"}, "dtype must be"),
    ("reduce", "f2", {**TWO, "combine": "add"}, "out of range"),
    ("reduce", "f0", {**ONE, "combine": "maximum"}, "an empty axis has no maximum"),
    ("argmax", "c2", {"dimension": 0}, "dtype must be"),
    ("argmax", "f2", {"dimension": 1}, "out of range"),
    ("argmin", "f0", {"dimension": 0}, "no extreme"),
    ("cumulative", "c2", {"dimension": 0, "combine": "minimum"}, "dtype must be"),
    ("cumulative", "f", {"dimension": 0, "combine": "add"}, "out of range"),
    ("sort", "c2", {"dimension": 0}, "dtype must be"),
    ("argsort", "f", {"dimension": 0}, "out of range"),
    ("reduce_window", "b2", WINDOW, "dtype must be"),
    ("reduce_window", "f2x2", WINDOW, "window must have 2 entries"),
    ("dot_general", "f2 h2", DOT, "one dtype"),
    ("dot_general", "i2 i2", {**DOT, "precision": "tf32"}, "must be float or complex"),
    ("dot_general", "f2 f", DOT, "rhs batch and contracting dims names axis 0"),
    ("dot_general", "f2 f2", {**DOT, "rhs_contracting_dims": []}, "equally many contracting"),
    ("dot_general", "f2 f3", DOT, "lhs axis 0 has 2 and rhs axis 0 has 3"),
    ("convolution", "f1x1 f1x1", CONV, "3 or more"),
    ("convolution", "f1x1x1x1 f1x1x1x1", CONV, "low must have 2 entries"),
    ("convolution", "f1x1x1 f1x1x0", CONV, "must not be empty"),
    ("convolution", "f1x2x1 f1x1x1", CONV, "kernel's channels"),
    ("convolution", "f1x2x1 f3x1x1", {**CONV, "groups": 2}, "divide the features"),
    ("fft", "f4", {"kind": "FFT", "length": 4}, "must be complex"),
    ("fft", "c4", {"kind": "RFFT", "length": 4}, "must be float"),
    ("fft", "c4", {"kind": "IRFFT", "length": 4}, "must have size 3"),
    ("cholesky", "h2x2", {}, "32 bits or more"),
    ("lu", "f2x3", {}, "square"),
    ("eigh", "f2x3", {}, "square"),
    ("qr", "f2", {}, "rank 2 or more"),
    ("svd", "i2x2", {}, "must be float or complex"),
    ("triangular_solve", "f2x2 f3x1", {"lower": True}, "batch axes and rows"),
    ("check", "b u", {"message": ""}, "optionally, a 0-d int64"),
    ("if", "b1 f", {"true_branch": FIRST, "false_branch": FIRST}, "0-d bool"),
    ("if", "b f i", {"true_branch": FIRST, "false_branch": SECOND}, "branches must give the same"),
    ("if", "b f", {"true_branch": SECOND, "false_branch": FIRST}, "value 1 is not defined"),
    ("while", "f", {"cond": FIRST, "body": FIRST}, "cond must give one 0-d bool"),
    ("while", "b f", {"cond": FIRST, "body": SECOND}, "keep each carry"),
    ("scan", "", SCAN, "fewer operands"),
    ("scan", "f f3", {**SCAN, "sequence_count": 1}, "`length` rows"),
    ("scan", "f", {**SCAN, "body": NOTHING}, "keep each carry"),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "constraint"), BROKEN)
def test_a_broken_constraint_is_named_with_its_node(op, operands, attributes, constraint):
    inputs = [
        {"dtype": _DTYPES[text[0]], "shape": [int(size) for size in re.findall(r"\d+", text)]}
        for text in operands.split()
    ]
    node = {"op": op, "inputs": list(range(len(inputs))), "source": "f.py:7", **attributes}
    graph = Graph.parse({"version": 1, "inputs": inputs, "nodes": [node], "outputs": []})
    with pytest.raises(GraphError, match=rf"^node 0 \({op}.*f\.py:7\): .*{re.escape(constraint)}"):
        graph.bind([TensorType(DTYPES[each.dtype], each.shape) for each in graph.inputs])
