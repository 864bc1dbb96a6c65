"""Each example gives, through the tracer and through a server, what it gives in plain NumPy."""

import runpy

import pytest

import joulewire as jw
from tests.support.examples import EXAMPLES, FOLDER, load_example
from tests.support.tracing import assert_same, check
from tests.support.worlds import assert_same_world


@pytest.mark.parametrize("path", EXAMPLES)
def test_example_matches_numpy(path):
    kernel, inputs = load_example(path)
    check(kernel, *inputs(), executors=["reference"])


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES)
def test_example_is_verified_by_a_server(path, client, executor):
    kernel, inputs = load_example(path)
    remote, local = inputs(), inputs()
    result = client.run(kernel, *remote, executor=executor, verify=True)
    assert result.report.verification.passed
    for actual, expected in zip((result.value, *remote), (kernel(*local), *local), strict=True):
        if expected is not None:
            found = jw.compare(actual, expected, rtol=1e-4)
            assert found.passed, str(found)


def test_the_solver_prints_what_it_prints_at_home(client, executor, capsys):
    example = runpy.run_path(str(FOLDER / "jacobi_solver.py"))
    result = client.run(example["solve"], *example["problem"](100), 1e-6, executor=executor)
    printed = capsys.readouterr().out
    assert_same(result.value, example["solve"](*example["problem"](100), 1e-6))
    assert printed == capsys.readouterr().out
    assert result.report.segments == len(printed.splitlines()) + 1


def test_the_regression_learns_what_it_learns_at_home(client, executor):
    example = runpy.run_path(str(FOLDER / "logistic_regression.py"))
    remote, local = (example["LogisticRegression"]() for _ in range(2))
    result = client.run(remote.fit, *example["data"](300), executor=executor)
    assert result.value is remote
    assert_same_world(remote, local.fit(*example["data"](300)))
    assert result.report.segments == 2  # one to learn how long the list of losses is
