import shutil
import subprocess

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if (
        shutil.which("nvidia-smi")
        and not subprocess.run("nvidia-smi", capture_output=True).returncode
    ):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))
