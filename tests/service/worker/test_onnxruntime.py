"""The third executor, through a real server, against onnxruntime in this process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import joulewire as jw
from joulewire_protocol.tensors import BFLOAT16
from tests.support.onnx_models import (
    SENTENCES,
    from_text,
    minilm_path,
    onnxruntime_outputs,
    program_of,
    tokenise,
)
from tests.support.servers import expect, serving

SOFTMAX = from_text("m (float[n, k] x) => (float[n, k] y) { y = Softmax(x) }")
# Its output's shape follows a matrix product, which the importer refuses only once it meets it.
POSITIVES = from_text(
    """m (float[n, n] x) => (int64[2, k] y) {
        p = MatMul(x, x)  r = Relu(p)  y = NonZero(r) }"""
)
NOISE = from_text("m (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")
FILL = from_text(
    "m (int64[1] n) => (float y) { a = ConstantOfShape(n)  y = ReduceSum<keepdims = 0>(a) }"
)
X = np.random.default_rng(0).standard_normal((5, 5), np.float32)


@pytest.fixture
def trusted(trusting):
    with trusting.client() as client:
        yield client


@pytest.fixture
def load(tmp_path):
    return lambda model: program_of(model, tmp_path)


def test_a_new_shape_compiles_nothing(trusted, load):
    program = load(SOFTMAX)
    trusted.run(program, {"x": X})
    for x in (X[:1], X[:3, :2], X.T[::-1], X[:0]):
        result = trusted.run(program, {"x": x})
        np.testing.assert_array_equal(
            result.value["y"], onnxruntime_outputs(SOFTMAX, {"x": x})["y"]
        )
        report = result.report
        assert (report.executor, report.timing.compile_seconds) == ("onnxruntime", 0)
        assert (report.work.flops, report.energy.joules > 0) == (None, True)
        assert "FLOP" not in str(report)


def test_the_import_of_a_new_shape_is_in_the_report(trusted, load):
    steps = " ".join(f"x{i + 1} = Softmax(x{i})" for i in range(400))
    program = load(from_text(f"m (float[n] x0) => (float[n] x400) {{ {steps} }}"))
    for size in (1, 2):
        timing = trusted.run(program, {"x0": X[0, :size]}, executor="reference").report.timing
        assert timing.compile_seconds + timing.run_seconds > 0.8 * timing.total_seconds
    again = trusted.run(program, {"x0": X[0, :2]}, executor="reference").report
    assert again.timing.compile_seconds == again.energy.compile_joules == 0


def test_other_options_keep_the_graph(trusted, load):
    program = load(SOFTMAX)
    wide = trusted.run(program, {"x": X}, precision="float64", verify=True)
    assert wide.report.executor == "xla"
    assert trusted.run(program, {"x": X}, executor="reference").report.executor == "reference"
    with pytest.raises(jw.UnsupportedError, match="native precision only"):
        trusted.run(program, {"x": X}, executor="onnxruntime", precision="float16")
    with pytest.raises(jw.UnsupportedError, match="only ONNX models"):
        trusted.run(np.negative, X, executor="onnxruntime")
    with pytest.raises(jw.UnsupportedError, match=r"RandomNormalLike.*use the executor auto"):
        trusted.run(load(NOISE), {"x": X[0]}, executor="xla")


def test_an_untrusted_upload_never_reaches_it(client, load):
    assert client.run(load(SOFTMAX), {"x": X}, verify=True).report.executor == "xla"
    assert {row.executor for row in client.profile(load(SOFTMAX), {"x": X}).rows} == {
        "xla",
        "reference",
    }
    with pytest.raises(jw.UnsupportedError, match="--trust-uploads"):
        client.run(load(SOFTMAX), {"x": X}, executor="onnxruntime")
    with pytest.raises(jw.UnsupportedError, match=r"RandomNormalLike.*--trust-uploads"):
        client.register("noise", load(NOISE))


def test_a_client_that_does_not_name_itself_is_not_given_it(trusting, trusted, load):
    trusted.register("softmax", load(SOFTMAX))
    trusted.register("noise", load(NOISE))

    def post(route, x):
        return trusting.http.post(f"/v1/{route}", json={"inputs": [x]})

    report = post("execute?program=softmax&verify=true", [[1, 2]]).json()["report"]
    assert (report["executor"], report["work"]["flops"] > 0) == ("xla", True)
    assert "onnxruntime" not in post("profile?program=softmax", [[1, 2]]).text
    for route in ("execute", "profile"):
        expect(post(f"{route}?program=noise", [1]), 422, "unsupported", "upgrade the SDK")
    asked = post("execute?program=noise&executor=onnxruntime", [1])
    assert asked.json()["report"]["executor"] == "onnxruntime"


def test_it_runs_what_the_importer_cannot(trusted, load):
    found = trusted.run(load(POSITIVES), {"x": X}).value["y"]
    np.testing.assert_array_equal(found, np.nonzero(X @ X > 0))
    noise = trusted.run(load(NOISE), {"x": np.zeros(10_000, np.float32)}).value["y"]
    assert abs(noise.std() - 1) < 0.05


def classifier(labels):
    model = onnx.ModelProto.FromString(from_text("m (float[n, 2] x) => (int64[n] label) {}"))
    make, weights = onnx.helper.make_node, {"coefficients": [1.0, 0, 0, 1, -1, -1]}
    texts = isinstance(labels[0], str)
    for_classifier = {"classlabels_strings" if texts else "classlabels_ints": labels}
    for_map = {"classlabels_strings" if texts else "classlabels_int64s": labels}
    options = weights | for_classifier | {"intercepts": [0.0] * 3, "post_transform": "SOFTMAX"}
    model.graph.node.extend(
        [
            make("LinearClassifier", ["x"], ["label", "p"], domain="ai.onnx.ml", **options),
            make("ZipMap", ["p"], ["scores"], domain="ai.onnx.ml", **for_map),
        ]
    )
    key = onnx.TensorProto.STRING if texts else onnx.TensorProto.INT64
    model.graph.output[0].type.tensor_type.elem_type = key
    row = onnx.helper.make_map_type_proto(key, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output.add(name="scores", type=onnx.helper.make_sequence_type_proto(row))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model.SerializeToString()


def test_a_classifiers_dicts_of_scores_come_as_columns(trusted, load):
    model, given = classifier([30, 10, 20]), {"x": X[:, :2]}
    expected, actual = onnxruntime_outputs(model, given), trusted.run(load(model), given).value
    np.testing.assert_array_equal(actual["label"], expected["label"])
    assert actual["scores"].tolist() == [[row[30], row[10], row[20]] for row in expected["scores"]]
    with pytest.raises(jw.UnsupportedError, match=r"'label'.*string: encode its text as numbers"):
        trusted.run(load(classifier(["a", "b", "c"])), given)


def test_what_it_cannot_load_is_imported_and_the_report_says_so(trusted, load):
    program = load(from_text("m (bfloat16[n] x) => (bfloat16[n] y) { y = Add(x, x) }"))
    for _ in range(2):
        result = trusted.run(program, {"x": np.ones(2, BFLOAT16)}, verify=True)
        assert (result.value["y"].tolist(), result.report.executor) == ([2, 2], "xla")
        assert "onnxruntime cannot" in result.report.notes[0]
    with pytest.raises(jw.UnsupportedError, match=r"Nothing is not supported.*cannot load it"):
        trusted.register("nothing", load(from_text("m (float x) => (float y) { y = Nothing(x) }")))


def test_verification_holds_it_to_the_reference_or_says_that_it_cannot(trusted, load):
    report = trusted.run(load(SOFTMAX), {"x": X}, verify=True).report
    assert (report.executor, report.verification.passed) == ("onnxruntime", True)
    assert report.energy.verify_joules > 0
    wide = np.random.default_rng(1).standard_normal((50, 50), np.float32)
    with pytest.raises(jw.VerificationError):
        trusted.run(load(SOFTMAX), {"x": wide}, verify=True, atol=0)
    for model, x in ((NOISE, X[0]), (POSITIVES, X)):
        with pytest.raises(jw.UnsupportedError, match=r"cannot verify.*Run without verify"):
            trusted.run(load(model), {"x": x}, verify=True)


def test_a_profile_ranks_it_beside_the_others(trusted, load):
    rows = {row.name: row for row in trusted.profile(load(SOFTMAX), {"x": X}).rows}
    assert {"onnxruntime native", "xla native", "reference float64"} <= rows.keys()
    assert 0 < rows["onnxruntime native"].error < 1e-6
    assert rows["onnxruntime native"].gflop_per_joule > 0
    alone = trusted.profile(load(NOISE), {"x": X[0]})
    assert [row.name for row in alone.rows] == ["onnxruntime native"]
    assert "no float64 reference" in alone.notes[0]


def test_outputs_stay_resident_and_are_inputs_again(trusted, load):
    program = load(SOFTMAX)
    with trusted.scope():
        kept = trusted.run(program, {"x": X}, keep=True).value["y"]
        twice = trusted.run(program, {"x": kept}).value["y"]
    once = onnxruntime_outputs(SOFTMAX, {"x": X})["y"]
    np.testing.assert_array_equal(twice, onnxruntime_outputs(SOFTMAX, {"x": once})["y"])


def test_errors_name_the_input_or_the_node(trusted, load):
    with pytest.raises(jw.InputError, match=r"must have dtype float32.*x: float32\[n, k\]"):
        trusted.run(load(SOFTMAX), {"x": X.astype(float)})
    program = load(from_text("m (float[n] x, float[k] z) => (float[n] y) { y = Add(x, z) }"))
    with pytest.raises(jw.ComputationError, match=r"in the Add node.*3 by 4") as caught:
        trusted.run(program, {"x": X[0, :3], "z": X[0, :4]})
    assert ".h:" not in str(caught.value)


@pytest.mark.one_machine
def test_its_memory_is_bounded_and_given_back(trusting, trusted, load):
    program = load(FILL)
    trusted.run(program, {"n": np.array([1])})
    worker = psutil.Process(trusting.info()["workers"][0]["pid"])
    before = worker.memory_info().rss
    for count in (25_000_000, 240_000_000):  # the second fits only once the first's room is freed
        assert trusted.run(program, {"n": np.array([count])}).value["y"] == 0
    assert worker.memory_info().rss - before < 2**27
    with pytest.raises(jw.LimitError, match="memory_bytes=1073741824"):
        trusted.run(program, {"n": np.array([300_000_000])})


@pytest.mark.slow
@pytest.mark.one_machine
def test_a_crash_costs_only_its_own_job(tmp_path, load):
    divide = from_text("m (int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }")
    with serving(tmp_path, "--trust-uploads") as server, server.client() as client:
        client.register("divide", load(divide), max_batch_size=8)

        def quotient(a):
            return client.run("divide", {"a": np.array([a]), "b": np.array([-1])}).value["y"][0]

        with ThreadPoolExecutor(6) as pool:
            calls = [pool.submit(quotient, a) for a in (1, 2, -(2**63), 3, 4, 5)]
        fatal = calls.pop(2)
        assert [call.result() for call in calls] == [-1, -2, -3, -4, -5]
        if fatal.exception() is None:  # only x86 traps on this division
            pytest.skip("onnxruntime survived it")
        assert isinstance(fatal.exception(), jw.WorkerLostError)
        assert "crash its executor" in str(fatal.exception())


@pytest.mark.slow
def test_a_piper_voice_with_its_noise_at_zero(trusted):
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", voice)
    program = jw.load(path)
    for count in (11, 30):
        phonemes = np.random.default_rng(count).integers(14, 60, (1, count))
        scales = np.float32([0, 1, 0])  # of the noise, the length and the durations' noise
        given = {"input": phonemes, "input_lengths": np.array([count]), "scales": scales}
        expected = onnxruntime_outputs(path, given, optimised=True)["output"]
        assert expected.std() > 0.01
        np.testing.assert_allclose(
            trusted.run(program, given).value["output"], expected, atol=1e-4, strict=True
        )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "independent"), [("model", True), ("model_quantized", False)])
def test_minilm_is_batched_unless_it_is_quantised(tmp_path, name, independent):
    delay = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    (tmp_path / "models/minilm/1").mkdir(parents=True)
    (tmp_path / "models/minilm/1/model.onnx").symlink_to(minilm_path(name))
    (tmp_path / "models/minilm/config.pbtxt").write_text(delay)
    feeds = [tokenise([sentence], 16) for sentence in SENTENCES[:4]]
    with serving(tmp_path, f"--models={tmp_path / 'models'}") as server, server.client() as client:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda feed: client.run("minilm", feed), feeds))
        if independent:
            assert client.run("minilm", feeds[0], verify=True).report.executor == "onnxruntime"
    for feed, result in zip(feeds, results, strict=True):
        (expected,) = onnxruntime_outputs(minilm_path(name), feed, optimised=True).values()
        np.testing.assert_allclose(result.value["last_hidden_state"], expected, atol=1e-4)
        assert result.report.batch_size == (4 if independent else 1)
