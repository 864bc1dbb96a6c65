"""Runs a function eagerly and through the tracer, and holds the two to one meaning."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np

from joulewire_protocol.errors import ComputationError
from joulewire_protocol.tensors import BFLOAT16, TensorType, kind_of, real_dtype
from joulewire_tracer import trace
from joulewire_tracer.core.failures import failed_check
from joulewire_tracer.numpy.capture.tracing import trace_call
from tests.support.execution import execute

_TOLERANCES = {np.dtype("f2"): 4e-3, BFLOAT16: 3e-2, np.dtype("f4"): 2e-5, np.dtype("f8"): 1e-11}


def run_program(program, *arguments, executor="reference"):
    inputs = program.signature.flatten(arguments)
    program.graph.bind([TensorType.of(each) for each in inputs])
    outputs = execute(executor, program.graph, [*inputs, *program.constants])
    return program.signature.rebuild(outputs, arguments)


def run_traced(function, *arguments, executor="reference"):
    return run_program(trace(function, *arguments), *arguments, executor=executor)


class InProcessServer:
    """Runs the segments of a call whose graph breaks."""

    keeps_results = interprets = undoes_all = False

    def __init__(self, executor="reference"):
        self.executor, self.graphs = executor, []

    def outputs(self, graph, constants, inputs):
        self.graphs.append(graph)
        inputs = [getattr(each, "elements", each) for each in inputs]
        graph.bind([TensorType.of(each) for each in inputs])
        try:
            return execute(self.executor, graph, [*inputs, *constants])
        except ComputationError as error:
            raise failed_check(str(error)) from None

    def run(self, segment, returned):
        outputs = self.outputs(*segment)
        return [*outputs[:returned], *(SimpleNamespace(elements=o) for o in outputs[returned:])]


def run_call(function, *arguments, executor="reference", server=None, breaks=True):
    """As `client.run` of a function does it: the graph may break, and what is stored is kept."""
    server = server or InProcessServer(executor)
    call = trace_call(function, arguments, server=server if breaks else None)
    server.notes = call.notes
    try:
        inputs = call.binding.inputs()
        inputs = inputs if call.inputs is None else call.inputs
        return call.finish(server.outputs(call.program.graph, call.program.constants, inputs))
    except BaseException:
        call.abandon()
        raise


def run_eager(function, *arguments):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return function(*arguments)


def assert_same(actual, expected, slack=1):
    """The same structure, Python types, dtypes and shapes, and values to within rounding."""
    assert type(actual) is type(expected), f"{type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, slack)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if kind_of(expected.dtype) not in "fc":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = slack * _TOLERANCES[real_dtype(expected.dtype.newbyteorder("="))]
    wide = complex if expected.dtype.kind == "c" else float
    actual, expected = actual.astype(wide), expected.astype(wide)
    scale = np.abs(expected[np.isfinite(expected)])
    floor = tolerance * (np.median(scale) + 0.1 if scale.size else 0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=floor)


def check(function, *arguments, executors=("reference",), slack=1):
    """The traced function returns what the eager one does, and leaves its arguments the same."""
    eager_arguments = copy.deepcopy(arguments)
    expected = run_eager(function, *eager_arguments)
    program = trace(function, *copy.deepcopy(arguments))
    for executor in executors:
        given = copy.deepcopy(arguments)
        assert_same(run_program(program, *given, executor=executor), expected, slack)
        assert_same(given, eager_arguments, slack)
    return program
