"""Each example gives, through the tracer, what it gives in plain NumPy."""

import runpy
from pathlib import Path

import pytest

from tests.support.tracing import check

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize("executor", ["reference", pytest.param("xla", marks=pytest.mark.slow)])
def test_example_matches_numpy(path, executor):
    example = runpy.run_path(str(path))
    check(example[path.stem], *example["inputs"](), executors=[executor])
