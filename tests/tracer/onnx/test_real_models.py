"""Whole models against onnxruntime: MiniLM, and the convolutional graphs that onnx ships."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from joulewire_tracer.onnx import Model, read_model
from tests.support.onnx_models import (
    SENTENCES,
    assert_close,
    imported_outputs,
    minilm_path,
    onnxruntime_outputs,
    tokenise,
)

SHIPPED = Path(onnx.__file__).parent / "backend/test/data/light"


def with_random_weights(name):
    """The shipped graph makes each weight with ConstantOfShape, and ends in a softmax."""
    model, generator = onnx.load(SHIPPED / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        if len(shape) == 1:
            weights = generator.uniform(0.5, 1, shape)
        else:
            weights = generator.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights), node.output[0]))
        graph.node.remove(node)
    graph.output.add(name=graph.node[-1].input[0])  # the scores, which a softmax would hide
    model.ir_version = 7
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("name", "executor"),
    [
        ("squeezenet", "reference"),
        pytest.param("squeezenet", "xla", marks=pytest.mark.slow),
        pytest.param("resnet50", "reference", marks=pytest.mark.slow),
        pytest.param("resnet50", "xla", marks=pytest.mark.slow),
        pytest.param("shufflenet", "xla", marks=pytest.mark.slow),
        pytest.param("inception_v1", "xla", marks=pytest.mark.slow),
    ],
)
def test_a_shipped_graph_matches_onnxruntime(name, executor):
    data = with_random_weights(name)
    model = Model(data)
    (port,) = model.inputs
    inputs = {port.name: np.random.default_rng(1).normal(size=port.shape).astype(np.float32)}
    actual = imported_outputs(executor, model, inputs)
    for output, expected in onnxruntime_outputs(data, inputs).items():
        assert np.ptp(expected) > 0
        np.testing.assert_allclose(actual[output], expected, 0, 1e-4 * abs(expected).max())


@pytest.fixture(scope="module")
def minilm():
    return Model(read_model(minilm_path()))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "length"), [(1, None), (3, 7), (8, None), (2, 128)])
def test_minilm_matches_onnxruntime(minilm, executor, count, length):
    inputs = tokenise(SENTENCES[:count], length)
    (expected,) = onnxruntime_outputs(minilm_path(), inputs, optimised=True).values()
    (actual,) = imported_outputs(executor, minilm, inputs).values()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)


@pytest.mark.slow
def test_quantised_minilm_matches_onnxruntime_between_its_roundings(executor):
    """Each side of each DynamicQuantizeLinear gets onnxruntime's values, so no tie can spread."""
    model, inputs = onnx.load(minilm_path("model_quantized")), tokenise(SENTENCES)
    graph = model.graph
    quantisers = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    cut = [name for node in quantisers for name in (*node.input, *node.output)]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in cut)
    expected = onnxruntime_outputs(model.SerializeToString(), inputs)
    for name in cut:
        inputs[f"given {name}"] = array = expected[name]
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(f"given {name}", code, array.shape))
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in cut else name for name in node.input]
    actual = imported_outputs(executor, model.SerializeToString(), inputs)
    exact = {name for node in quantisers for name in node.output}
    assert exact
    for name, array in expected.items():
        assert_close(actual[name], array, rtol=0, atol=0 if name in exact else 1e-4, label=name)
