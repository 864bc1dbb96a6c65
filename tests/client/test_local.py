import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

import joulewire as jw
from tests.support.servers import has_ended, wait_until


def test_a_private_server_is_its_own_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    for name, value in [("URL", "http://127.0.0.1:1"), ("TOKEN", "shared"), ("LISTEN_PORT", "1")]:
        monkeypatch.setenv(f"JOULEWIRE_{name}", value)
    monkeypatch.setenv("JOULEWIRE_DATA_DIR", str(tmp_path / "inherited"))
    with pytest.raises(ZeroDivisionError), jw.local(workers=1) as client:  # noqa: PT012
        client.register("negate", jw.trace(np.negative, np.ones(2)))
        assert client.run("negate", np.ones(2)).value.tolist() == [-1, -1]
        worker = psutil.Process(client.info()["workers"][0]["pid"])
        processes = [worker, worker.parent()]
        assert "JOULEWIRE_TOKEN" not in worker.environ()
        assert client.token not in ("", "shared")
        raise ZeroDivisionError
    assert not any(process.is_running() for process in processes)
    assert not list(tmp_path.iterdir())


def test_it_ends_when_its_owner_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = (
        "import numpy as np, joulewire as jw\n"
        "from tests.support.servers import endless\n"
        "with jw.local() as client:\n"
        "    print(client.url, client.token, flush=True)\n"
        "    client.run(endless, np.array(1.0))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as owner:
        url, token = owner.stdout.readline().split()
        with jw.Client(url, token=token) as client:
            wait_until(lambda: any(worker["busy"] for worker in client.info()["workers"]))
        processes = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(processes) >= 2
    wait_until(lambda: all(map(has_ended, processes)))
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(shutil.which("nvidia-smi"), reason="there may be a GPU")
def test_asking_for_a_missing_gpu_says_so():
    with (
        pytest.raises(jw.ConnectError, match=r"(?i)did not start.*gpu.*cuda"),
        jw.local(device="gpu"),
    ):
        pass


def libraries(worker):
    """Of the slow ones, those whose compiled parts the process has loaded."""
    paths = " ".join(each.path for each in psutil.Process(worker["pid"]).memory_maps())
    return {name for name in ("jaxlib", "scipy", "onnx", "onnxruntime") if f"/{name}/" in paths}


def patch_workers(monkeypatch, folder, code):
    """`code` runs in each worker, just before it imports JAX."""
    (folder / "sitecustomize.py").write_text(
        "import sys, time\n"
        "class Hook:\n"
        "    def find_spec(self, name, *_):\n"
        f"        if name == 'jax': {code}\n"
        "if 'joulewire_service.worker.main' in sys.orig_argv: sys.meta_path.insert(0, Hook())\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads a process's mappings")
def test_it_imports_on_need_and_off_the_clock(server, tmp_path, monkeypatch):
    patch_workers(monkeypatch, tmp_path, "time.sleep(6)")
    with jw.local(device="cpu", workers=1) as client:
        (worker,), devices = client.info()["workers"], client.info()["devices"]
        assert client.run(np.negative, np.ones(2)).report.executor == "reference"
        assert libraries(worker) == set()
        assert client.run(np.linalg.cholesky, 4 * np.eye(1)).value == 2
        assert libraries(worker) == {"scipy"}
        report = client.run(np.negative, np.ones(2), executor="xla", timeout=5).report
        assert report.timing.compile_seconds > 6 > report.timing.run_seconds
        assert libraries(worker) == {"scipy", "jaxlib"}
        assert client.info()["devices"] == devices
        if server.info()["devices"][0]["kind"] == "cpu":
            assert devices[0]["precisions"] == server.info()["devices"][0]["precisions"]


def test_a_jax_that_is_found_broken_late_leaves_the_reference(tmp_path, monkeypatch):
    patch_workers(monkeypatch, tmp_path, "raise ImportError('no JAX today')")
    with jw.local(device="cpu", workers=2) as client:
        wait_until(lambda: len(client.info()["workers"]) == 2)
        with pytest.raises(jw.UnsupportedError, match=r"xla is off.*no JAX today"):
            client.run(np.negative, np.ones(2), executor="xla")
        result = client.run(np.negative, np.ones(2), verify=True)
        assert result.value.tolist() == [-1, -1]
        assert result.report.fallback == client.info()["devices"][0]["xla_problem"]


@pytest.mark.slow
@pytest.mark.parametrize("plugin", ["jax_plugins", "libtpu"])
def test_jax_is_asked_at_the_start_where_it_may_have_an_accelerator(plugin, tmp_path, monkeypatch):
    patch_workers(monkeypatch, tmp_path, "raise ImportError('JAX was asked')")
    (tmp_path / plugin).mkdir()
    with pytest.raises(jw.ConnectError, match="JAX was asked"), jw.local():
        pass


def test_the_sdk_is_imported_when_a_name_is_first_used():
    script = (
        "import sys, numpy as np, joulewire as jw\n"
        "jw.local, np.dtype('bfloat16')\n"
        "assert not {'pydantic', 'joulewire_tracer', 'httpx'} & set(sys.modules)\n"
        "from joulewire import *\n"
        "assert Client is jw.Client and set(jw.__all__) <= set(dir(jw))\n"
        "assert not hasattr(jw, 'nothing') and '__getattr__' not in vars(jw)\n"
        "assert not {'jax', 'scipy', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
