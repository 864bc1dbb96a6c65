"""If, Loop, Scan, functions and sequences, against onnxruntime."""

import numpy as np
import pytest

from joulewire_protocol.errors import UnsupportedError
from joulewire_tracer.onnx import Model
from tests.support.onnx_models import assert_matches_onnxruntime, from_text

X = np.arange(6, dtype=np.float32).reshape(3, 2) / 4
STEP = "(int64 i, bool go, float[] a)"

# The model, the control flow that its graph must have, and the inputs that it is specialised on.
MODELS = {
    "branch on data": ("""g (float[n,2] x) => (float[] y) <float one = {1}> {
        s = ReduceSum<keepdims=0>(x)  c = Greater(s, one)
        y = If(c) <then_branch = t () => (float[] a) { a = Add(x, one) },
                   else_branch = e () => (float[] b) { b = Neg(x) }> }""", {"if"}),
    "branch on a shape": ("""g (float[n,2] x) => (float[] y) <int64 six = {6}> {
        s = Size(x)  c = Equal(s, six)
        y = If(c) <then_branch = t () => (float[] a) { a = Transpose(x) },
                   else_branch = e () => (float[] b) { b = Det(x) }> }""", set()),
    "counted loop with rows": (f"""g (float[n,2] x) => (float[] y, float[] rows)
        <int64 m = {{3}}> {{
        y, rows = Loop(m, , x) <body = b {STEP} => (bool on, float[] z, float[] r) {{
            on = Identity(go)  r = Gather(x, i)  z = Add(a, r) }}> }}""", {"scan"}),
    "loop until large": (f"""g (float[n,2] x) => (float[] y)
        <bool yes = {{1}}, float top = {{99}}> {{
        y = Loop(, yes, x) <body = b {STEP} => (bool on, float[] z) {{
            z = Add(a, a)  s = ReduceMax<keepdims=0>(z)  on = Less(s, top) }}> }}""", {"while"}),
    "loop with a computed count": (f"""g (float[n,2] x) => (float[] y) {{
        s = ReduceSum<keepdims=0>(x)  m = Cast<to=7>(s)
        y = Loop(m, , x) <body = b {STEP} => (bool on, float[] z) {{
            on = Identity(go)  z = Add(a, x) }}> }}""", {"while"}),
    "loop that grows": (f"""g (float[n,2] x) => (float[] y) <int64 m = {{3}}> {{
        y = Loop(m, , x) <body = b {STEP} => (bool on, float[] z) {{
            on = Identity(go)  z = Concat<axis=0>(a, x) }}> }}""", set()),
    "loop that stops on its count": (f"""g (float[n,2] x) => (float[] y, float[] rows)
        <bool yes = {{1}}, int64 two = {{2}}> {{
        y, rows = Loop(, yes, x) <body = b {STEP} => (bool on, float[] z, float[] r) {{
            on = Less(i, two)  z = Add(a, x)  r = Neg(z) }}> }}""", set()),
    "loop that computes a shape": ("""g (float[n,2] x) => (float[] y)
        <int64 m = {2}, int64[1] one = {1}, int64[1] rest = {-1}> {
        k = Loop(m, , one) <body = b (int64 i, bool go, int64[] a) => (bool on, int64[] z) {
            on = Identity(go)  z = Add(a, one) }>
        s = Concat<axis=0>(rest, k)  y = Reshape(x, s) }""", set()),
    "loop that fills a sequence": ("""g (float[n,2] x) => (float[] y) <int64 m = {3}> {
        parts = SplitToSequence<keepdims=0>(x)  empty = SequenceEmpty()
        all = Loop(m, , empty)
            <body = b (int64 i, bool go, seq(float[]) a) => (bool on, seq(float[]) z) {
            on = Identity(go)  r = SequenceAt(parts, i)  e = Exp(r)  z = SequenceInsert(a, e) }>
        fewer = SequenceErase(all)  y = ConcatFromSequence<axis=1, new_axis=1>(fewer) }""", set()),
    "scan backwards along an axis": ("""g (float[n,2] x) => (float[] y, float[] rows)
        <float[3] zero = {0, 0, 0}> {
        y, rows = Scan(zero, x) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[3] a, float[3] v) => (float[3] z, float[3] r) {
                z = Add(a, v)  r = Neg(z) }> }""", {"scan"}),
    "functions with attributes": ("""g (float[n,2] x) => (float[] y) {
        a = local.Outer<slope=0.5>(x)  y = local.Outer<slope=3.0>(a) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <slope> (v) => (w) {
            n = Neg(v)  u = local.Inner<k: float = @slope>(n)  w = Neg(u) }
        <domain: "local", opset_import: ["": 18]> Inner <k> (v) => (w) {
            w = LeakyRelu<alpha: float = @k>(v) }""", set()),
    "nodes out of order": ("g (float[n,2] x) => (float[] y) { y = Exp(a)  a = Neg(x) }", set()),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_control_flow_matches_onnxruntime(name, executor):
    text, primitives = MODELS[name]
    model = Model(from_text(text))
    graph, _ = model.specialise([X])
    assert not model.shaping
    assert {node.op for node, _ in graph.walk()} & {"if", "while", "scan"} == primitives
    assert_matches_onnxruntime(executor, from_text(text), {"x": X})


def test_the_branch_not_taken_at_first_is_there_too():
    assert_matches_onnxruntime("reference", from_text(MODELS["branch on data"][0]), {"x": -X})


@pytest.mark.parametrize("flag", [True, False])
def test_branches_on_an_input_may_differ_in_shape(flag):
    data = from_text("""g (float[n,2] x, bool[1] cached) => (float[] y) {
        y = If(cached) <then_branch = t () => (float[] a) { a = Concat<axis=0>(x, x) },
                        else_branch = e () => (float[] b) { b = Neg(x) }> }""")
    assert Model(data).shaping == {1}
    assert_matches_onnxruntime("reference", data, {"x": X, "cached": np.array([flag])})


def test_computed_branches_that_differ_in_shape_are_refused():
    data = from_text("""g (float[n,2] x) => (float[] y) { s = ReduceSum(x)  c = Cast<to=9>(s)
        y = If(c) <then_branch = t () => (float[] a) { a = Transpose(x) },
                   else_branch = e () => (float[] b) { b = Neg(x) }> }""")
    with pytest.raises(UnsupportedError, match=r"If node 'y'.*float32\[2, 3\].*float32\[3, 2\]"):
        Model(data).specialise([X])
