"""The package works where it is installed, away from this tree."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import clean_environment

ROOT = Path(__file__).parents[1]
UV = ROOT / ".tools/bin/uv"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def install(folder, requirement):
    subprocess.run([UV, "venv", "-q", "-p", sys.executable, folder / "venv"], check=True)
    subprocess.run([UV, "pip", "install", "-q", "-p", folder / "venv", requirement], check=True)

    def run(program, *arguments, **variables):
        command = [folder / "venv/bin" / program, *arguments]
        environment = clean_environment() | variables
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return run


def test_the_wheel_runs_the_examples_of_the_readme_and_the_sdk_page(tmp_path):
    subprocess.run([UV, "build", "-q", "--out-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert "joulewire_service/server/http/ui/index.html" in zipfile.ZipFile(wheel).namelist()
    run = install(tmp_path, f"{wheel}[server]")
    for page, printed in [("README.md", "same result: True"), ("docs/sdk.md", "(64, 512)")]:
        script = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S))
        (tmp_path / "example.py").write_text(script)
        done = run("python", "example.py")
        assert printed in done.stdout, done.stderr
        assert done.returncode == 0, done.stderr


def test_the_light_client_from_a_git_url_calls_a_server_and_names_what_it_lacks(tmp_path, server):
    run = install(tmp_path, f"joulewire @ git+file://localhost{ROOT}")
    (tmp_path / "kernel.py").write_text("def double(x): return 2 * x")
    (tmp_path / "x.json").write_text("[1, 21]")
    remote = {"JOULEWIRE_URL": server.url, "JOULEWIRE_TOKEN": server.token}
    assert "42." in run("joulewire", "run", "kernel.py:double", "x.json", **remote).stdout
    assert "joulewire[server]" in run("joulewire", "run", "kernel.py:double", "x.json").stderr
    assert "joulewire[onnx]" in run("joulewire", "inspect", "model.onnx").stderr
    assert not list(tmp_path.glob("venv/lib/*/site-packages/jax"))
