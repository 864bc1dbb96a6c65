"""What users stored with each version of the formats still opens. Never rewrite those files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import joulewire as jw
from tests.support.arrays import assert_identical
from tests.support.servers import serving
from tests.support.teams import member

FIRST = Path(__file__).parent / "stored/1"
DIGEST = "sha256:11243e35a89bff834785a49d3c08bd57e806e2344d257650d5a9a87a7f18df1c"


def test_tensors_of_version_1():
    tensors = jw.read(FIRST / "tensors.jwb")
    assert_identical(tensors["w"], np.array([[0, 2, 4], [1, 3, 5]], np.float32))
    assert_identical(tensors["flags"], np.array([True, False]))


def test_a_program_and_a_data_directory_of_version_1(tmp_path):
    shutil.copytree(FIRST / "data", tmp_path / "data")
    with serving(tmp_path) as server, server.client() as client:
        with member(server, "ada") as ada, pytest.raises(jw.ForbiddenError, match="to admin"):
            ada.client.unregister("layer")
        for program, name in [("layer", "layer"), (jw.load(FIRST / "program.jwb"), DIGEST)]:
            total = np.zeros(())
            result = client.run(program, {"x": np.ones(3, np.float32)}, total, 2)
            assert_identical(result.value["y"], np.array([18.0, 24.0]))
            assert (result.value["first"], total, result.report.program) == (18, 42, name)
