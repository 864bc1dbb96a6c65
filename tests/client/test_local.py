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
