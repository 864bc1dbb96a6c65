"""The life of a model in `--models`: versions, warming, loading and unloading."""

import gzip
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from tritonclient import http
from tritonclient.utils import InferenceServerException

import joulewire as jw
from joulewire_service.server.stores.model_repository import find_model, list_models, warmup_inputs
from tests.support.onnx_models import from_text
from tests.support.servers import serving, wait_until

CONFIG = """
name: "layer"  # dynamic_batching { }
platform: "onnxruntime_onnx"
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [300] }, { name: "y", reshape: { shape: [] } }]
instance_group [{ count: 2, kind: KIND_GPU }]
dynamic_batching { preferred_batch_size: [4, 8] max_queue_delay_microseconds: 100 }
parameters { key: "intra_op_thread_count" value: { string_value: "0" } }
"""
WARMUP = """max_batch_size: 4 model_warmup [{ name: "two" batch_size: 2 count: 3
    inputs: { key: "x" value: { data_type: TYPE_FP32 dims: [%d] %s } } }]"""
ONE = {"x": np.ones((1, 2), np.float32)}


def times(factor):
    model = onnx.ModelProto.FromString(
        from_text("m (float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }")
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([factor] * 2), "w"))
    return model


def put(models, name, versions, config=None):
    """Each version multiplies by its number."""
    for version in versions:
        (models / name / str(version)).mkdir(parents=True)
        path = models / name / str(version) / "model.onnx"
        onnx.save(times(int(version)), path, save_as_external_data=True, size_threshold=0)
    if config is not None:
        (models / name / "config.pbtxt").write_text(config)
    return models / name


class Triton:
    def __init__(self, server):
        self._client, self._headers = (
            http.InferenceServerClient(f"127.0.0.1:{server.port}"),
            server.headers,
        )

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *given, **options: method(*given, **options, headers=dict(self._headers))

    def factor(self, name, version=""):
        given = http.InferInput("x", [1, 2], "FP32").set_data_from_numpy(ONE["x"])
        return self.infer(name, [given], model_version=version).as_numpy("y")[0, 0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put(folder, "newest", [2, 10, "011"], CONFIG)
    put(folder, "pinned", [1, 2], "version_policy: { specific: { versions: [1] } }")
    put(folder, "both", [1, 2, 3], "version_policy { latest { num_versions: 2 } }")
    put(folder, "warm", [1], WARMUP % (2, "random_data: true"))
    put(folder, "cold", [1], WARMUP % (3, "zero_data: true"))
    onnx.save(times(5), folder / "plain.onnx")
    (folder / "broken.onnx").write_bytes(b"\x08\x09\x3a\xff")
    (folder / "._plain.onnx").write_bytes(b"\0\5\x16\7")  # macOS leaves these in archives
    (folder / "closed").mkdir()  # unlike a permission, too long a name stops root too
    (folder / "closed/config.pbtxt").write_text(f'default_model_filename: "{"x" * 300}"')
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory, models):
    with serving(
        tmp_path_factory.mktemp("served"), f"--models={models}", "--max-body-bytes=1MiB"
    ) as server:
        yield server


@pytest.fixture
def triton(served):
    connected = Triton(served)
    yield connected
    connected._client.close()


def test_the_policy_chooses_the_versions(served, triton):
    assert [triton.factor(name) for name in ("newest", "pinned", "both", "plain")] == [10, 1, 3, 5]
    assert triton.factor("both", "2") == 2
    assert triton.get_model_metadata("both")["versions"] == ["2", "3"]
    assert not triton.is_model_ready("both", "1")
    with pytest.raises(InferenceServerException, match="only version 1 of pinned"):
        triton.factor("pinned", "2")
    with served.client() as client:
        result = client.run("pinned", ONE)
        assert (result.value["y"][0, 0], result.report.executor) == (1, "onnxruntime")
        with pytest.raises(jw.RequestError, match="--models"):
            client.unregister("plain")
    ignored = "input.reshape, instance_group, dynamic_batching.preferred_batch_size, parameters"
    assert f"not honoured: {ignored}\n" in served.log()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken", "truncated or damaged"),
        ("closed", "cannot read closed/xxx"),
        ("cold", "the warm-up 'two' failed: input 'x' is float32[2, 3]"),
    ],
)
def test_a_model_that_failed_to_load_says_why(served, models, triton, name, words):
    (listed,) = [each for each in triton.get_model_repository_index() if each["name"] == name]
    assert (listed["state"], triton.is_model_ready(name)) == ("UNAVAILABLE", False)
    with served.client() as client, pytest.raises(jw.ProgramNotFoundError) as by_sdk:
        client.run(name, ONE)
    with pytest.raises(InferenceServerException) as by_triton:
        triton.load_model(name)
    for message in (listed["reason"], str(by_sdk.value), str(by_triton.value)):
        assert words in message
        assert str(models) not in message
    ready = served.http.post("/v2/repository/index", json={"ready": True}).json()
    assert name not in [each["name"] for each in ready]


def test_no_request_is_dropped_while_a_model_is_replaced(served, models, triton):
    put(models, "moving", [1])
    assert {"name": "moving", "state": "UNAVAILABLE", "reason": "it is not loaded"} in (
        triton.get_model_repository_index()
    )
    triton.load_model("moving")
    done = threading.Event()

    def keep_calling(call):
        factors = []
        while not done.is_set():
            factors.append(call())
        return [*factors, call()]

    def over_v2():
        given = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}
        reply = served.http.post("/v2/models/moving/infer", json={"inputs": [given]}).json()
        assert reply["outputs"][0]["data"][0] == int(reply["model_version"])
        return int(reply["model_version"])

    with served.client() as client, ThreadPoolExecutor(2) as pool:
        calls = over_v2, lambda: client.run("moving", ONE).value["y"][0, 0]
        callers = [pool.submit(keep_calling, call) for call in calls]
        try:
            for version in (2, 3, 4):
                put(models, "moving", [version], WARMUP % (2, "zero_data: true"))
                triton.load_model("moving")
            (put(models, "moving", [5]) / "5/model.onnx").write_bytes(b"")
            with pytest.raises(InferenceServerException, match="empty"):
                triton.load_model("moving")
        finally:
            done.set()
        for factors in (caller.result() for caller in callers):
            assert (factors, factors[-1]) == (sorted(factors), 4)


def test_a_model_is_unloaded_after_the_requests_that_have_begun(served, models, triton):
    delay = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 1500000 }"
    put(models, "leaving", [7], delay)
    triton.load_model("leaving")
    with served.client() as client, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.run, "leaving", ONE)
        served.wait_for(queued=1)
        triton.unload_model("leaving")
        assert not triton.is_model_ready("leaving")
        assert waiting.result().value["y"][0, 0] == 7
        with pytest.raises(jw.ProgramNotFoundError, match="since it was unloaded"):
            client.run("leaving", ONE)
        with pytest.raises(jw.RequestError, match="--models; choose another name"):
            client.register("leaving", jw.trace(np.negative, np.ones(1)))
    triton.load_model("leaving")
    assert triton.is_model_ready("leaving")


def test_only_the_operators_folder_is_loaded_from(served, triton):
    with pytest.raises(InferenceServerException, match="only from the server's --models"):
        triton.load_model("plain", config='{"max_batch_size": 2}')
    for name in ("absent", "..", "plain.onnx"):
        reply = served.http.post(f"/v2/repository/models/{name.replace('.', '%2E')}/load")
        assert reply.status_code == 404
    triton.load_model("identity")
    with pytest.raises(InferenceServerException, match="not from the server's --models"):
        triton.unload_model("identity")


def test_a_compressed_body_is_held_to_the_limit(served):
    bomb, headers = gzip.compress(bytes(2**26)), {"content-encoding": "gzip"}
    reply = served.http.post("/v2/models/plain/infer", content=bomb, headers=headers)
    assert (reply.status_code, "max_body_bytes" in reply.json()["error"]) == (413, True)


@pytest.mark.slow
@pytest.mark.one_machine
def test_every_worker_is_warmed_and_a_new_one_too(tmp_path):
    put(tmp_path / "models", "warm", [1], WARMUP % (2, "random_data: true"))
    with serving(tmp_path, f"--models={tmp_path / 'models'}", workers=2) as server:

        def runs():
            return server.metric('attempts_total{ending="answered",task="run"}')

        assert runs() >= 3
        os.kill(
            wait_until(lambda: runs() == 6 and server.info())["workers"][0]["pid"], signal.SIGKILL
        )
        wait_until(lambda: runs() == 9)
        with server.client() as client:
            assert client.run("warm", ONE).report.timing.compile_seconds == 0
        (found,) = server.http.get("/v2/models/warm/stats").json()["model_stats"]
        assert found["inference_count"] == 1


@pytest.mark.slow
def test_a_warm_up_compiles_a_model_that_runs_as_a_graph(tmp_path):
    entry = put(
        tmp_path / "models", "narrow", [1], WARMUP.replace("FP32", "BF16") % (2, "zero_data: true")
    )
    model = from_text("m (bfloat16[n, 2] x) => (bfloat16[n, 2] y) { y = Add(x, x) }")
    (entry / "1/model.onnx").write_bytes(model)
    with serving(tmp_path, f"--models={tmp_path / 'models'}") as server:
        wait_until(lambda: server.metric('xla_checks_total{result="passed"}') == 1, seconds=30)


def test_warm_up_data_comes_from_a_file_for_one_row(tmp_path):
    entry = put(tmp_path, "m", [1], WARMUP % (2, 'input_data_file: "row"'))
    (warmup,) = find_model(entry).config.warmups
    with pytest.raises(jw.StorageError, match="warmup/row"):
        warmup_inputs(entry, warmup, 2**20)
    (entry / "warmup").mkdir()
    np.float32([3, 4]).tofile(entry / "warmup/row")
    assert warmup_inputs(entry, warmup, 2**20).array(0).tolist() == [[3, 4], [3, 4]]
    with pytest.raises(jw.LimitError, match="max_body_bytes"):
        warmup_inputs(entry, warmup, 15)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("version_policy: { all: {} }", ["0", "2", "10"]),
        ("version_policy { specific { versions: 10 versions: 0 } }", ["0", "10"]),
        ("version_policy { latest { num_versions: 9 } }", ["0", "2", "10"]),
        ("version_policy { specific { versions: [3] } }", "version 3, which has no folder"),
        ("version_policy { specific {} }", "chooses no version"),
        ("version_policy { specfic { versions: [2] } }", "must be one of"),
        ("version_policy { all {} latest {} }", "must be one of"),
        ("name: 'm'\nmax_batch_size: eight", "not valid: 2:17"),
        ("version_policy { all {}", "not valid"),
        (WARMUP % (-1, ""), "a size in place of each -1"),
    ],
)
def test_policies_and_their_mistakes(tmp_path, config, expected):
    entry = put(tmp_path, "m", [0, 2, 10, "03", "٤"], config)
    if isinstance(expected, list):
        assert list(find_model(entry).files) == expected
    else:
        with pytest.raises(jw.JoulewireError, match=expected):
            find_model(entry)


def test_a_config_as_other_systems_save_it(tmp_path):
    entry = put(tmp_path, "m", [1], "")

    def read(encoding, newline):
        text = "# größer\nmax_batch_size: 8\n"
        (entry / "config.pbtxt").write_text(text, encoding, newline=newline)
        return find_model(entry).config.max_batch_size

    assert read("utf-8-sig", "\r\n") == read("cp1252", "\r\n") == read("utf-8", "\r") == 8
    with pytest.raises(jw.PayloadError, match="save it as UTF-8"):
        read("utf-16", "\r\n")


def test_a_folder_of_models_that_cannot_be_listed_is_named(tmp_path):
    with pytest.raises(jw.StorageError, match=r"cannot read --models .*gone: No such file"):
        list_models(tmp_path / "gone")
