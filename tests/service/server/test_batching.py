"""Calls that share a run. A long delay in the config makes each batch exactly what a test sends."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient import http

import joulewire as jw
from joulewire_service.messages import tasks
from joulewire_service.messages.results import BatchResult, RunResult, Work
from joulewire_service.messages.usage import Component, Energy
from joulewire_service.pool.interface import Job, Outcome
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.batching import Batch, BatchPolicy, Rows
from tests.support.onnx_models import from_text, onnxruntime_outputs, program_of
from tests.support.servers import endless, serving

LOOK_UP = from_text(
    """m (int64[n, k] ids) => (float[n, k] y, int64[n] top) {
        table = Constant<value = float[4] {1, 2, 4, 8}>()
        found = Gather(table, ids)  y = Softmax(found)
        top = ArgMax<axis = 1, keepdims = 0>(y) }"""
)
# One scale over the whole tensor, as in a dynamically quantised model.
SCALED = from_text("m (float[n, k] x) => (float[n, k] y) { most = ReduceMax(x)  y = Div(x, most) }")
MASKED = from_text(  # a mask's huge values beside a small dependence
    """m (float[n, k] x) => (float[n, c] y) { most = ReduceMax(x)  scaled = Mul(x, most)
        huge = Constant<value = float {-1e9}>()  mask = Mul(x, huge)
        y = Concat<axis = 1>(scaled, mask) }"""
)
POOLED = from_text("m (float[n, k] x) => (float[r, c] y) { y = Transpose(x) }")
FIXED = from_text("m (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }")
WAITING = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batching")
    brief = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 300000 }"
    models = {"look_up": LOOK_UP, "counted": LOOK_UP, "scaled": SCALED, "pooled": POOLED}
    for name, model in (models | {"fixed": FIXED, "brief": LOOK_UP, "masked": MASKED}).items():
        (folder / f"models/{name}/1").mkdir(parents=True)
        (folder / f"models/{name}/1/model.onnx").write_bytes(model)
        (folder / f"models/{name}/config.pbtxt").write_text(brief if name == "brief" else WAITING)
    with serving(folder, f"--models={folder / 'models'}") as server:
        yield server


@pytest.fixture
def sdk(served):
    with served.client() as client:
        yield client


def together(*calls):
    """The result of each, or its error."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def runs(client, name, key, arrays, **options):
    return [lambda x=x: client.run(name, {key: np.array(x)}, **options) for x in arrays]


def assert_looked_up(value, ids):
    expected = onnxruntime_outputs(LOOK_UP, {"ids": np.array(ids)})
    np.testing.assert_allclose(value("y"), expected["y"], rtol=1e-6, strict=True)
    np.testing.assert_array_equal(value("top"), expected["top"], strict=True)


@pytest.mark.parametrize("executor", ["auto", "xla", "reference"])
def test_each_caller_gets_its_own_rows_and_share(sdk, executor):
    given = [[[0, 1]], [[3, 2], [1, 2]], [[2, 0]]]
    results = together(*runs(sdk, "look_up", "ids", given, executor=executor))
    for result, ids in zip(results, given, strict=True):
        assert_looked_up(result.value.get, ids)
        assert result.report.batch_size == 3
        assert f"{len(ids)} of its 4 rows" in result.report.energy.notes[-1]
    one, two, other = (result.report.energy.joules for result in results)
    assert one == other == pytest.approx(two / 2)
    assert len({result.report.id for result in results}) == 3


def test_the_apis_and_kinds_of_reply_mix(served, sdk):
    def inferred(ids, binary):
        given = http.InferInput("ids", [2, 3], "INT64").set_data_from_numpy(np.array(ids), binary)
        outputs = [http.InferRequestedOutput(name, binary) for name in ("top", "y")]
        with http.InferenceServerClient(f"127.0.0.1:{served.port}") as triton:
            return triton.infer("look_up", [given], outputs=outputs, headers=dict(served.headers))

    first, second = [[0, 1, 2], [3, 0, 0]], [[1, 3, 1], [2, 2, 3]]
    replies = together(lambda: inferred(first, True), lambda: inferred(second, False))
    for reply, ids in zip(replies, (first, second), strict=True):
        assert_looked_up(reply.as_numpy, ids)
        assert reply.get_response()["parameters"]["batch_size"] == 2
    kept, sent = together(
        *runs(sdk, "look_up", "ids", [first], keep=True), *runs(sdk, "look_up", "ids", [second])
    )
    assert_looked_up(lambda name: kept.value[name].numpy(), first)
    assert_looked_up(sent.value.get, second)
    assert kept.report.batch_size == 2


def test_an_error_reaches_only_its_caller(sdk):
    given = [[[0, 1]], [[9, 1]], [[3, 1]], [[1, 2]]]
    first, failed, *rest = together(*runs(sdk, "look_up", "ids", given, timeout=4))
    assert isinstance(failed, jw.ComputationError)
    for result, ids in zip([first, *rest], [given[0], *given[2:]], strict=True):
        assert_looked_up(result.value.get, ids)
        assert result.report.batch_size == 1


def test_what_cannot_share_runs_alone_and_at_once(sdk):
    start = time.monotonic()
    for ids, options in [([[0]] * 5, {}), ([[0]] * 4, {}), ([[1]], {"verify": True})]:
        result = sdk.run("look_up", {"ids": np.array(ids)}, **options)
        assert_looked_up(result.value.get, ids)
        assert result.report.batch_size == 1
    fixed = sdk.run("fixed", {"x": np.ones((1, 2), np.float32)})
    assert fixed.value["y"].sum() == -2
    assert "no effect, since axis 0 of input 'x' is fixed at 1" in fixed.report.notes[0]
    assert time.monotonic() - start < 30, "one of them waited out the delay"


def test_a_delay_ends_by_itself_and_never_takes_the_deadline(sdk):
    given = [[[0]], [[1, 2]]]  # of other lengths
    for result, ids in zip(together(*runs(sdk, "brief", "ids", given)), given, strict=True):
        assert_looked_up(result.value.get, ids)
        assert (result.report.batch_size, result.report.timing.queue_seconds > 0.29) == (1, True)
    assert_looked_up(sdk.run("look_up", {"ids": np.array([[1]])}, timeout=2).value.get, [[1]])


def test_rows_that_depend_on_each_other_are_answered_singly(served, sdk):
    same = np.float32([[1, 2], [1, 2]])
    ones = np.ones((4, 2), np.float32)
    lucky = [same, same[:, ::-1].copy()]  # of one maximum
    for alike in [same, same], [ones[:1], ones[1:]], lucky:  # which show nothing
        for result in together(*runs(sdk, "scaled", "x", alike)):
            assert (result.report.batch_size, result.value["y"].max()) == (2, 1)
    for result in together(*runs(sdk, "scaled", "x", [same, 3 * same])):
        assert (result.report.batch_size, result.value["y"].max()) == (1, 1)
        assert "no longer batched" in result.report.notes[0]
    assert "differed from that call's alone" in sdk.run("scaled", {"x": same}).report.notes[0]
    assert served.log().count("scaled: this program is no longer batched") == 1


def test_neither_zeros_nor_outliers_hide_a_dependence(sdk):
    x = np.float32([[1, 2], [1, 2]])
    for _ in range(2):
        _, result = together(*runs(sdk, "masked", "x", [0 * x, x]))
        assert result.report.batch_size == 2
    result, _ = together(*runs(sdk, "masked", "x", [x, 3 * x]))
    assert (result.report.batch_size, result.value["y"].max()) == (1, 4)


def test_an_output_without_the_batchs_rows_is_answered_singly(sdk):
    given = [np.full((2, 3), each, np.float32) for each in (1, 2)]
    for result, x in zip(together(*runs(sdk, "pooled", "x", given)), given, strict=True):
        np.testing.assert_array_equal(result.value["y"], x.T, strict=True)
        assert "for 4 rows, output 0 was float32[3, 4]" in result.report.notes[0]


def test_statistics_and_configuration_are_tritons(served, sdk):
    together(*runs(sdk, "counted", "ids", [[[0]], [[1]], [[2], [3]]]))
    with pytest.raises(jw.ComputationError):
        sdk.run("counted", {"ids": np.full((5, 1), 7)})
    with http.InferenceServerClient(f"127.0.0.1:{served.port}") as triton:
        (found,) = triton.get_inference_statistics("counted", headers=served.headers)["model_stats"]
        everything = triton.get_inference_statistics(headers=served.headers)["model_stats"]
        config = triton.get_model_config("counted", headers=served.headers)
    assert found in everything
    counts = {name: each["count"] for name, each in found["inference_stats"].items()}
    assert (found["inference_count"], found["execution_count"]) == (4, 1)
    assert (counts["success"], counts["queue"], counts["compute_infer"], counts["fail"]) == (
        3,
        3,
        3,
        1,
    )
    (batch,) = found["batch_stats"]
    assert (batch["batch_size"], batch["compute_infer"]["count"]) == (4, 1)
    assert found["inference_stats"]["compute_infer"]["ns"] == pytest.approx(
        3 * batch["compute_infer"]["ns"], abs=5
    )
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [-1])
    assert "'fixed' is not batched: axis 0 of input 'x' is fixed at 1" in served.log()


@pytest.mark.slow
def test_a_registered_model_batches_what_waits_and_does_after_a_restart(tmp_path):
    with serving(tmp_path) as server, server.client() as client:
        client.register("look_up", program_of(LOOK_UP, tmp_path), max_batch_size=8)
        for program in (program_of(FIXED, tmp_path), jw.trace(np.negative, np.ones(3))):
            with pytest.raises(jw.RequestError, match=r"cannot be batched.*is fixed at"):
                client.register("fixed", program, max_batch_size=8)
        with pytest.raises(jw.RequestError, match="max_batch_size=0"):
            client.register("look_up", program_of(LOOK_UP, tmp_path), max_batch_size=0)
    with serving(tmp_path) as server, server.client() as client, ThreadPoolExecutor(5) as pool:
        assert client.programs()["look_up"]["max_batch_size"] == 8
        assert client.run("look_up", {"ids": np.array([[1]])}).report.timing.queue_seconds == 0
        client.register("endless", jw.trace(endless, np.array(1.0)))  # an upload is a job too
        pool.submit(client.run, "endless", np.array(1.0), executor="reference", timeout=2)
        server.wait_for(busy=1)
        given = [[[0, 1]], [[2, 1]], [[3, 0]]]  # which xla pads to four rows
        waiting = [
            pool.submit(call) for call in runs(client, "look_up", "ids", given, executor="xla")
        ]
        hurried = pool.submit(
            *runs(client, "look_up", "ids", [[[0, 0]]], executor="xla", timeout=0.5)
        )
        assert isinstance(hurried.exception(), jw.DeadlineError)
        for future, ids in zip(waiting, given, strict=True):
            assert_looked_up(future.result().value.get, ids)
            assert (future.result().report.batch_size, future.result().report.executor) == (
                3,
                "xla",
            )


def test_the_shares_of_a_measured_batch_are_attributed_and_add_up():
    task = tasks.RunTask("id", "key", "bundle", tasks.KeepReply())
    job, policy = Job(task, Buffer.of(b"x"), None, lambda size: None), BatchPolicy("m", 8)
    calls = [(job, Rows(policy, None, size)) for size in (1, 2, 4)]
    batch = Batch(calls, lambda size: Buffer.of(bytearray(size)))
    parts = [Component("nvml", "measured", 9, 8, 11, 3, 6), Component("cpu", "modelled", 1, 0.5, 2)]
    whole = Energy(10, 8.5, 13, "measured", 5, 3, 0, parts, [])
    result = BatchResult((RunResult("xla", Work(0, 0, 0)),) * 3, (0, 0, 0), "distinct")
    shares = [outcome.energy for outcome in batch.deal(Outcome(result, [], None, whole))]
    for name in ("joules", "low_joules", "high_joules", "compile_joules", "verify_joules"):
        assert sum(getattr(share, name) for share in shares) == pytest.approx(getattr(whole, name))
    assert sum(share.components[0].idle_joules for share in shares) == pytest.approx(3)
    assert [share.joules for share in shares] == pytest.approx([10 / 7, 20 / 7, 40 / 7])
    assert {share.method for share in shares} == {"attributed"}
    assert [each.method for each in shares[0].components] == ["attributed", "modelled"]
