"""`auto` on a real server, whose policy sees only the times that each call's input names."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import joulewire as jw
from joulewire_protocol.reports import NOT_WORTH_COMPILING, REFERENCE_IS_FASTER, TIMING_REFERENCE
from tests.support.faults import SLEEP_SECONDS
from tests.support.onnx_models import from_text, program_of
from tests.support.servers import endless, serving

pytestmark = [
    pytest.mark.one_machine,
    pytest.mark.filterwarnings("error::joulewire.JoulewireWarning"),
]
LONG = 10.0  # more than any of these programs' compiles


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    with serving(folder, "--memory-bytes=64MiB", fault="scripted_clock") as running:
        yield running


def seconds(reference, xla=0.0, size=2):
    """Each test has a size or a function of its own, and so starts afresh."""
    return np.resize([reference, xla], size)


def reports(client, function, x, count, **options):
    results = [client.run(function, x, **options) for _ in range(count)]
    for result in results:
        np.testing.assert_allclose(result.value, function(x), rtol=1e-6)
    return [result.report for result in results]


def executors(found):
    return "".join(report.executor[0] for report in found)


def test_a_small_function_is_not_compiled_and_the_sdk_lets_that_pass(server, client):
    before = server.log().count("/v1/info")
    first, second = reports(client, np.arcsinh, seconds(0), 2)
    assert (first.executor, first.fallback) == ("reference", NOT_WORTH_COMPILING)
    assert (second.fallback, second.checked, second.notes) == (NOT_WORTH_COMPILING, None, ())
    assert second.timing.compile_seconds == 0
    assert server.log().count("/v1/info") == before


@pytest.mark.parametrize(("size", "resident"), [(3, False), (4, True)])
def test_the_switch_compiles_and_checks_once(client, size, resident):
    x = seconds(LONG, size=size)
    given = client.put(x) if resident else x  # a resident input is never a prepared call
    found = [client.run(np.arcsinh, given).report for _ in range(6)]
    assert executors(found) == "rxxxxx"
    assert [each.checked for each in found] == [None] + ["passed"] * 5
    assert [each.fallback for each in found[1:]] == [None] * 5
    for figure in "compile_joules", "verify_joules":
        assert [getattr(each.energy, figure) > 0 for each in found[1:]] == [True] + [False] * 4


def test_it_goes_back_to_a_faster_reference(client):
    found = reports(client, np.arcsinh, seconds(LONG, 2 * LONG, size=5), 6)
    assert executors(found) == "rxxxrr"
    assert (found[-1].fallback, found[-1].timing.compile_seconds) == (REFERENCE_IS_FASTER, 0)


def test_verify_takes_xla_whatever_the_policy_has_found(client):
    x = seconds(1, 2, size=6)
    (first,) = reports(client, np.arcsinh, x, 1, verify=True)
    later = reports(client, np.arcsinh, x, 4)
    (last,) = reports(client, np.arcsinh, x, 1, verify=True)
    assert executors([first, *later, last]) == "xxxrrx"
    assert [each.fallback for each in later[2:]] == [TIMING_REFERENCE, REFERENCE_IS_FASTER]
    assert (last.checked, last.verification.note) == ("passed", None)


def in_place(x):
    x += np.arcsinh(x)
    x *= 2
    return x[::-1] + 1


@pytest.mark.parametrize("size", [7, 2**15])
def test_a_run_that_is_given_up_spoils_nothing(client, size):
    ours, theirs = seconds(LONG, size=size), seconds(LONG, size=size)
    result = client.run(in_place, ours)
    np.testing.assert_allclose(result.value, in_place(theirs))
    np.testing.assert_allclose(ours, theirs)
    assert (result.report.executor, result.report.checked) == ("xla", "passed")


def test_a_run_that_is_given_up_is_paid_for(server, client):
    def slow_to_give_up(x):
        return np.arcsinh(np.arctan(x) * 0 + x) + 1

    series = 'attempt_joules_total{ending="answered",method="modelled",task="run"}'
    before = server.metric(series)
    (report,) = reports(client, slow_to_give_up, seconds(LONG), 1)
    energy = report.energy
    assert report.executor == "xla"
    assert report.timing.compile_seconds > SLEEP_SECONDS
    total = energy.joules + energy.compile_joules + energy.verify_joules
    assert server.metric(series) - before == pytest.approx(total)


def test_a_loop_that_turns_out_long_is_given_up_and_stays_on_xla(client):
    def count_up(x, trips):
        return jw.while_loop(lambda y: y[2] < trips, lambda y: y + 1 + 0 * np.arcsinh(x), x)[2]

    x = np.array([0.001, LONG, 0])
    found = [client.run(count_up, x, np.array(trips)) for trips in (2, 10**6, 2, 2, 2, 2)]
    assert [each.value for each in found] == [2, 10**6, 2, 2, 2, 2]
    assert executors(each.report for each in found) == "rxxxxx"


def test_a_mismatch_at_the_switch_keeps_it_on_the_reference(client):
    def both(x):
        return np.arcsinh(np.cos(x - x) * x)

    x = seconds(LONG)
    assert reports(client, both, x, 1)[0].checked is None
    with pytest.warns(jw.JoulewireWarning, match="differed"):
        found = reports(client, both, x, 3)
    assert [(each.executor, each.checked) for each in found] == [("reference", "failed")] * 3


def test_the_reference_starts_again_if_xla_refuses_what_it_gave_up(client):
    def refused(x):
        return np.arccosh(np.arcsinh(x) + 1)

    found = reports(client, refused, seconds(LONG), 2)
    assert executors(found) == "rr"
    assert all("no arccosh" in each.fallback for each in found)
    assert found[1].timing.compile_seconds == 0


def test_xla_takes_what_the_reference_has_no_memory_for(client):
    assert executors(reports(client, np.arctanh, seconds(0.5, 0.5), 6)) == "x" * 6
    assert executors(reports(client, np.arcsinh, seconds(0, size=2**20), 1)) == "x"


def test_each_precision_has_a_choice_of_its_own(client):
    x = seconds(LONG, size=8)
    assert executors(reports(client, np.arcsinh, x, 2)) == "rx"
    narrow = [
        client.run(np.arcsinh, each, precision="float32") for each in (seconds(1e-3, size=8), x)
    ]
    assert executors(each.report for each in narrow) == "rx"
    for result in narrow:
        assert result.value[0] == np.float32(result.value[0]) > 0
    with pytest.raises(jw.UnsupportedError, match="has no tf32"):
        client.run(np.arcsinh, x, precision="tf32")


@pytest.mark.slow
def test_a_batch_is_compared_with_single_runs_on_its_own_executor(server, client, tmp_path):
    model = from_text("m (double[n, 2] x) => (double[n, 2] y) { y = Asinh(x) }")
    client.register("rows", program_of(model, tmp_path), max_batch_size=8)
    client.register("endless", jw.trace(endless, np.array(1.0)))
    given = [seconds(LONG + row)[None] for row in range(3)]
    before = server.metric('xla_checks_total{result="passed"}')  # a second single run would compile
    with ThreadPoolExecutor(4) as pool:
        pool.submit(client.run, "endless", np.array(1.0), executor="reference", timeout=2)
        server.wait_for(busy=1)
        results = list(pool.map(lambda x: client.run("rows", {"x": x}), given))
    for result, x in zip(results, given, strict=True):
        np.testing.assert_array_equal(result.value["y"], np.arcsinh(x))
        assert (result.report.executor, result.report.batch_size) == ("reference", 3)
    assert server.metric('xla_checks_total{result="passed"}') == before
