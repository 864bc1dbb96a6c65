import asyncio
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import joulewire as jw
from joulewire_protocol import encode
from joulewire_protocol.tensors import BFLOAT16, DTYPES
from tests.support.arrays import assert_identical

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
LARGE = np.arange(300 * 400, dtype=np.float32).reshape(300, 400)  # travels in shared memory
Pair = namedtuple("Pair", "low high")


def add_one_in_place(x):
    x += 1


@pytest.mark.parametrize("base", [GRID, LARGE], ids=["small", "large"])
def test_layouts_keep_their_values(client, executor, base):
    views = [
        np.asfortranarray(base),
        base[::-1],
        base[:, ::2],
        np.broadcast_to(base[0], base.shape),
        base.astype(">f4"),
        base[0, 0, ...],
        base[:, :0],
        base.reshape(2, 3, -1).transpose(1, 2, 0),
    ]
    for actual, view in zip(
        client.run("identity", *views, executor=executor).value, views, strict=True
    ):
        assert_identical(actual, view)


def test_transposed_inputs_reach_the_right_nodes(client, executor):
    a, b = LARGE.T % 7, LARGE % 5
    for x, y in [(a, b), (b.T.copy(), a.copy().T), (a.copy(), b)]:
        result = client.run(lambda x, y: (x @ y, y), x, y, executor=executor, verify=True)
        assert_identical(result.value[0], x @ y)
        assert_identical(result.value[1], y)


def test_every_dtype_comes_back(client, executor):
    arrays = [np.arange(3).astype(dtype) for dtype in DTYPES.values()]
    for actual, sent in zip(
        client.run("identity", *arrays, executor=executor).value, arrays, strict=True
    ):
        assert_identical(actual, sent)


@pytest.mark.parametrize("codec", ["bundle", "json", "npy", "ref", "ckhd"])
@pytest.mark.parametrize("x", [GRID, LARGE], ids=["small", "large"])
def test_a_transpose_in_every_codec(server, executor, codec, x):
    with server.client(codec=codec) as client:
        result = client.run(lambda x: x.T, x, executor=executor)
        assert_identical(result.value, x.T)
        assert result.value.flags.writeable
        kept = client.run(lambda x: x.T, x, executor=executor, keep=True).value
        assert_identical(kept.numpy(), x.T)
    if codec not in ("bundle", "json"):
        whole_bodies = len(encode([x], codec)) + len(encode([x.T.copy()], codec))
        assert result.report.work.payload_bytes == whole_bodies


def test_structures_and_scalars_are_as_numpy_gives_them(client, executor):
    def function(tree, scale):
        x = tree["x"] * scale + tree["rest"][0]
        return {"pair": Pair(x.min(), x.max()), "all": [x, None, "text"]}

    tree = {"x": GRID, "rest": (np.array(2.0, np.float32),)}
    assert repr(client.run(function, tree, 3, executor=executor).value) == repr(function(tree, 3))


def test_values_that_broke_other_systems(client, executor):
    def run(function, *inputs):
        return client.run(function, *inputs, executor=executor).value

    assert_identical(run(lambda x: x.sum(1), np.zeros((2, 0))), np.zeros(2))
    with pytest.raises((jw.JoulewireError, ValueError), match=r"zero-size|empty"):
        run(lambda x: x.max(), np.zeros((2, 0)))
    assert_identical(run(lambda x: x + 0, np.array([2**32])), np.array([2**32]))
    assert run(np.sum, np.ones(1000, BFLOAT16)) == 1000
    assert np.isnan(run(np.max, np.where(np.arange(4096) == 77, np.nan, 1).astype(np.float32)))
    assert_identical(run(lambda x: x == np.nan, np.array([np.nan])), np.array([False]))
    assert_identical(run(lambda: np.arange(3) * 2), np.array([0, 2, 4]))
    with pytest.raises(jw.ComputationError, match=r"index 5 is out of bounds.*test_run\.py:\d+"):
        run(lambda x, i: x[i], np.zeros(3), np.array([5]))


def test_a_changed_closure_is_never_stale(client, executor):
    k, weights = 1, np.arange(3, dtype=np.float32)

    def function(x):
        return x @ weights + k

    for _ in range(3):
        assert_identical(client.run(function, GRID, executor=executor).value, function(GRID))
        k += 1
        weights[0] += 5


def test_a_result_is_the_callers_own(client, executor):
    first = client.run(lambda x: x + 1, LARGE, executor=executor).value
    first += 1
    for _ in range(3):
        client.run(lambda x: x * 0, LARGE, executor=executor)
    assert_identical(first, LARGE + 2)


def test_a_frozen_program_refuses_another_shape(client, tmp_path):
    jw.trace(lambda x: x / len(x), np.ones(3)).save(tmp_path / "mean.jwb")
    program = jw.load(tmp_path / "mean.jwb")
    assert_identical(client.run(program, np.full(3, 6.0)).value, np.full(3, 2.0))
    with pytest.raises(jw.InputError, match=r"float64\[4\].*float64\[3\]"):
        client.run(program, np.ones(4))


def test_a_damaged_saved_program_is_refused(tmp_path):
    path = tmp_path / "program.jwb"
    jw.trace(lambda x: x @ LARGE, np.ones(300, np.float32)).save(path)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(jw.PayloadError, match=r"program\.jwb: tensor 0 is damaged"):
        jw.load(path)


@pytest.mark.parametrize("keep", [False, True])
def test_written_arguments_are_updated(client, executor, keep):
    whole = np.zeros((4, 4))
    before = client.info()["load"]["resident_tensors"]
    assert client.run(add_one_in_place, whole[::2].T, executor=executor, keep=keep).value is None
    assert_identical(whole, np.array([[1.0] * 4, [0] * 4] * 2))
    assert client.info()["load"]["resident_tensors"] == before


def test_out_receives_the_results(client):
    out = {"sum": np.zeros((), np.float32), "twice": np.zeros((3, 2), np.float32).T}
    value = client.run(lambda x: {"twice": x * 2, "sum": x.sum()}, GRID, out=out).value
    assert value["twice"] is out["twice"]
    assert_identical(out["twice"], GRID * 2)
    assert out["sum"] == 15
    square = np.zeros((2, 2), np.float32)
    assert client.run("matmul", GRID, GRID.T, out=square).value is square
    assert_identical(square, GRID @ GRID.T)


@pytest.mark.parametrize("program", [lambda x: +x, "identity"])
@pytest.mark.parametrize("out", [np.zeros((2, 3)), np.zeros((3, 2), np.float32), [GRID], {}])
def test_out_of_the_wrong_kind_is_refused(client, program, out):
    with pytest.raises(jw.InputError, match=r"^out "):
        client.run(program, GRID, out=out)


@pytest.mark.parametrize("x", [GRID, LARGE], ids=["small", "large"])
def test_resident_tensors(server, client, executor, x):
    tensor = client.put(x.T)
    kept = client.run(lambda a, b: a.T + b, tensor, x, executor=executor, keep=True).value
    with server.client() as other:
        found = other.tensor(kept.id)
        assert (found.dtype, found.shape) == (x.dtype, x.shape)
        result = other.run(lambda a: a * 2, found, executor=executor)
    assert_identical(result.value, x * 4)
    assert result.report.work.payload_bytes == x.nbytes
    for each in (tensor, kept):
        each.delete()
        with pytest.raises(jw.TensorNotFoundError, match=each.id):
            client.run("identity", each, executor=executor)


def test_a_resident_tensor_outlasts_the_reuse_of_buffers(client, executor):
    tensor = client.put(LARGE)
    for step in range(4):
        client.put(LARGE + step).delete()
        assert_identical(
            client.run(lambda a, b: a + 0 * b, tensor, LARGE * step, executor=executor).value, LARGE
        )


def test_named_programs(server, client):
    client.register("scaled-v1.0", jw.trace(lambda x, k: {"y": x * k}, GRID, 2))
    with server.client() as other:
        assert_identical(other.run("scaled-v1.0", GRID, 2).value["y"], GRID * 2)
        with pytest.raises(jw.InputError, match="constant 2"):
            other.run("scaled-v1.0", GRID, 3)
        client.register("scaled-v1.0", jw.trace(lambda x, k: (x - k,), GRID, 2))
        assert_identical(other.run("scaled-v1.0", GRID, 2).value[0], GRID - 2)
        client.register("scaled-v1.0", jw.trace(lambda x: -x, GRID))
        assert_identical(other.run("scaled-v1.0", GRID).value, -GRID)
        assert {"identity", "matmul", "scaled-v1.0"} <= set(other.programs())
        client.unregister("scaled-v1.0")
        with pytest.raises(jw.ProgramNotFoundError, match="scaled-v1"):
            other.run("scaled-v1.0", GRID)


@pytest.mark.parametrize("name", ["matmul", "../up", "a b", "", "x" * 129, "end\n"])
def test_bad_names_are_refused(client, name):
    with pytest.raises(jw.RequestError, match=r"built in|not a program name"):
        client.register(name, jw.trace(lambda x: x, GRID))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"executor": "gpu"}, jw.RequestError, "'xla' or 'onnxruntime'"),
        ({"timeout": -1}, jw.RequestError, "timeout"),
        ({"timeout": 1e9}, jw.LimitError, "max_timeout_seconds"),
        ({"rtol": 0.1}, jw.RequestError, "verify=True"),
        ({"keep": True, "out": GRID}, jw.RequestError, "out="),
        ({"precision": "tf32", "executor": "reference"}, jw.UnsupportedError, "no tf32"),
    ],
)
def test_bad_options_are_named(client, options, error, words):
    with pytest.raises(error, match=words):
        client.run("identity", GRID, **options)


def test_the_report_is_whole(client, executor):
    a = np.random.default_rng(0).random((200, 300))
    program = jw.trace(lambda a: a @ a.T + len(executor), a)
    first, second = (client.run(program, a, executor=executor).report for _ in range(2))
    assert (first.executor, first.fallback, first.attempts) == (executor, None, 1)
    assert first.id != second.id
    assert first.timing.compile_seconds > second.timing.compile_seconds == 0
    assert first.energy.compile_joules > second.energy.compile_joules == 0
    assert second.work.flops == 2 * 200 * 200 * 300 + 200 * 200
    assert second.work.payload_bytes == a.nbytes + 200 * 200 * 8
    assert second.energy.payload_estimate_nanojoules == 0.05 * second.work.payload_bytes
    assert 0 <= second.energy.low_joules <= second.energy.joules <= second.energy.high_joules
    assert second.energy.joules > 0
    assert second.energy.method in str(second)
    assert second.timing.run_seconds < second.timing.total_seconds


def test_a_failed_verification_holds_the_result_and_writes_nothing(client):
    def update(a, b):
        a[...] = a @ b
        return a

    random = np.random.default_rng(0)
    a, b = random.random((2, 32, 32), np.float32)
    before = a.copy()
    with pytest.raises(jw.VerificationError, match=r"test_run\.py") as caught:
        client.run(update, a, b, precision="bfloat16", verify=True, rtol=1e-6)
    assert not caught.value.result.report.verification.passed
    np.testing.assert_allclose(caught.value.result.value, a @ b, rtol=0.02)
    assert_identical(a, before)
    report = client.run(update, a, b, verify=True).report
    assert report.verification.passed
    assert report.energy.verify_joules > 0
    np.testing.assert_allclose(a, before @ b, rtol=1e-5)


def test_a_profile_ranks_the_precisions(client):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64))
    profile = client.profile(lambda a, b: a @ b, a, client.put(b), tolerance=1e-5)
    errors = {(row.executor, row.precision): row.error for row in profile.rows}
    rounded = a.astype(BFLOAT16).astype(float) @ b.astype(BFLOAT16).astype(float)
    expected = np.abs(rounded - a @ b).max() / np.abs(a @ b).max()
    for executor in ("reference", "xla"):
        assert errors[executor, "native"] < 1e-14 < errors[executor, "float32"] < 1e-5
        assert errors[executor, "bfloat16"] == pytest.approx(expected, rel=0.01)
    assert profile.best.joules == min(row.joules for row in profile.rows if row.error <= 1e-5)


@pytest.mark.parametrize(
    ("dtype", "precisions"), [("f8", ["native", "float32"]), ("f4", ["native", "float64"])]
)
def test_a_profile_has_one_row_for_the_same_work(client, dtype, precisions):
    def damped(x):
        return jw.fori_loop(0, 3, lambda _, y: np.tanh(y) * 0.5, x)

    profile = client.profile(damped, np.ones(4, dtype))
    assert [row.precision for row in profile.rows if row.executor == "xla"] == precisions
    assert any("the same work as native" in note and "bfloat16" in note for note in profile.notes)


def test_a_profile_loses_only_the_rows_that_fail(client):
    nearly_singular = np.array([[1, 1], [1, 1 + 1e-10]])
    profile = client.profile(np.linalg.inv, nearly_singular)
    assert {failure.precision for failure in profile.failures} == {"float32"}
    assert "ingular" in profile.failures[0].reason
    assert "native" in {row.precision for row in profile.rows}


def test_threads_share_a_client(client):
    def call(step):
        return client.run(lambda x: x + 1, LARGE * step).value

    with ThreadPoolExecutor(8) as pool:
        for step, value in enumerate(pool.map(call, range(40))):
            assert_identical(value, LARGE * step + 1)


def test_the_async_client_does_the_same(server):
    async def main():
        async with jw.AsyncClient(server.url, token=server.token) as client:
            tensor = await client.put(LARGE)
            calls = [client.run(lambda a, b: a + b, tensor, LARGE * k) for k in range(8)]
            for k, result in enumerate(await asyncio.gather(*calls)):
                assert_identical(result.value, LARGE * (k + 1))
            await client.register("negate", jw.trace(np.negative, GRID))
            assert "negate" in await client.programs()
            kept = (await client.run("negate", GRID, keep=True)).value
            assert_identical(await (await client.tensor(kept.id)).numpy(), -GRID)
            await client.unregister("negate")
            await tensor.delete()
            with pytest.raises(jw.TensorNotFoundError):
                await tensor.numpy()

    asyncio.run(main())


def test_map_keeps_order_bounds_its_lead_and_totals_energy(client):
    drawn, buffer = [], np.empty_like(LARGE)

    def refilled():
        for step in range(20):
            drawn.append(step)
            buffer[:] = step
            yield buffer, np.array(2, np.float32)

    results = client.map(np.multiply, refilled(), in_flight=3, executor="reference")
    joules = []
    for step, result in enumerate(results):
        assert len(drawn) <= step + 3
        assert_identical(result.value, np.full_like(LARGE, 2 * step))
        joules.append(result.report.energy.joules)
    assert (results.count, results.joules) == (20, pytest.approx(sum(joules)))
    assert results.low_joules <= results.joules <= results.high_joules
    assert "20 runs" in str(results)


def test_map_writes_arguments_and_raises_in_its_turn(client, capsys):
    rows = np.zeros((5, 2))
    assert len(list(client.map(add_one_in_place, iter(rows), progress=True))) == 5
    assert_identical(rows, np.ones((5, 2)))
    assert "5 runs" in capsys.readouterr().err
    results = client.map(lambda i: np.arange(3.0)[i], [np.array(1), np.array(9), np.array(2)])
    assert next(results).value == 1
    with pytest.raises(jw.ComputationError, match="index 9"):
        next(results)


def test_async_map(server):
    async def main():
        async with jw.AsyncClient(server.url, token=server.token) as client:
            results = client.map("identity", [GRID * k for k in range(10)])
            return [result.value[1, 2] async for result in results], results.count

    assert asyncio.run(main()) == (list(range(0, 50, 5)), 10)


def test_map_gives_what_a_loop_would(client):
    def accumulate(total, x):
        total += x
        return total.sum()

    total = np.zeros(3)
    sums = [result.value for result in client.map(accumulate, [(total, np.ones(3))] * 8)]
    assert sums == list(range(3, 27, 3))

    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return total

    def refilled():
        for step in range(8):
            total[:] = step
            yield Foreign()

    assert [result.value for result in client.map(np.sum, refilled())] == list(range(0, 24, 3))
    results = client.map(lambda x: x @ np.ones(3), [total, total, np.ones(4)])
    assert [next(results).value, next(results).value] == [21, 21]
    with pytest.raises(jw.TraceError):
        next(results)


def test_an_error_names_the_line_of_the_function_that_was_run(client):
    twins = [
        lambda a, i: (a + LARGE[0, :3])[i],
        lambda a, i: (a + LARGE[0, :3])[i],
    ]
    for twin in twins:
        with pytest.raises(
            jw.ComputationError, match=f"test_run.py:{twin.__code__.co_firstlineno}"
        ):
            client.run(twin, np.ones(3), np.array(9))


def test_a_repeated_call_sees_new_values_options_and_programs(client, executor):
    rows = np.random.default_rng(0).random((4, 300, 200), np.float32)

    def run(x, **options):
        return client.run("repeated", x, x[0], executor=executor, **options)

    for scale in (3, 5):
        client.register("repeated", jw.trace(lambda a, b, s=scale: a * s - b, rows[0], rows[0, 0]))
        for x in [*rows, *map(np.asfortranarray, rows)]:
            np.testing.assert_array_equal(run(x).value, x * scale - x[0])
        assert run(x, verify=True).report.verification.passed
        assert (run(x, precision="float64").value != run(x).value).any()
        np.testing.assert_array_equal(run(x, keep=True).value.numpy(), x * scale - x[0])
    client.unregister("repeated")
