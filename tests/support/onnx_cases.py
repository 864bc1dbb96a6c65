"""The node tests that the onnx package generates, and what becomes of each on our executors."""

import importlib
import pkgutil
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx.backend.test.case.node as generators

from joulewire_protocol.errors import UnsupportedError
from joulewire_protocol.tensors import kind_of
from joulewire_tracer.onnx import Model
from tests.support.execution import EXECUTORS, execute

# Each generates one operator's cases when it is imported, which takes 10 s for them all.
FAMILIES = sorted(module.name for module in pkgutil.iter_modules(generators.__path__))
_CASES = {}


class Outcome(NamedTuple):
    name: str
    operator: str
    refusal: str | None


def cases_of(family):
    if family not in _CASES:
        start = len(generators._NodeTestCases)
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(f"{generators.__name__}.{family}")
        _CASES[family] = generators._NodeTestCases[start:]
    return _CASES[family]


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def assert_close(actual, expected, *, rtol, atol, label=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if kind_of(expected.dtype) != "f":
        np.testing.assert_array_equal(actual, expected, label)
    else:
        wide = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=rtol, atol=atol, err_msg=label)


def refusal_of(case, executors=EXECUTORS):
    """Why a case is refused, or None if it passes. A wrong value or any other error is raised."""
    model = Model(case.model.SerializeToString())
    if model.blockers:
        return model.blockers[0]
    for inputs, outputs in case.data_sets:
        arrays = [_array(each) for each in inputs]
        try:
            graph, constants = model.specialise(arrays)
        except UnsupportedError as error:
            return str(error)
        for name in executors:
            results = execute(name, graph, [*arrays, *constants])
            for actual, expected in zip(results, map(_array, outputs), strict=True):
                # onnx's own runner allows bfloat16 this much.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                assert_close(actual, expected, rtol=rtol, atol=case.atol, label=f"{case.name} on {name}")
    return None
