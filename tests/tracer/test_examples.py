"""Each example gives, through the tracer and through a server, what it gives in plain NumPy."""

import pytest

import joulewire as jw
from tests.support.examples import EXAMPLES, load_example
from tests.support.tracing import check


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
