"""The released commit and the tree, each with its SDK and its server."""

import sys
from pathlib import Path

import psutil
import pytest

from tests.support.release import RELEASE, ROOT, install_release, output_of
from tests.support.servers import serving

PACKAGES = ["joulewire", "joulewire_protocol", "joulewire_service", "joulewire_tracer"]
_WHERE = "import sys\nfor name in sys.argv[1:]: print(__import__(name).__file__)"


def has_history():
    """A shallow clone lacks the release, and so does an unpacked archive."""
    if not (ROOT / ".git").exists():
        return False
    return bool(output_of("git", "rev-list", "--ignore-missing", "--max-count=1", RELEASE))


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    """The interpreter that has each version's SDK and server, and its command beside it."""
    if not has_history():
        pytest.skip(f"the release ({RELEASE:.7}) was not tested: the git history lacks it")
    found = {
        "released": install_release(tmp_path_factory.mktemp("release")),
        "new": Path(sys.executable),
    }
    venv = found["released"].parents[1]
    for version, python in found.items():
        paths = output_of(python, "-c", _WHERE, *PACKAGES).splitlines()
        assert [Path(path).is_relative_to(venv) for path in paths] == [version == "released"] * 4
    return found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Where each version's server keeps its log and its data directory."""
    return {version: tmp_path_factory.mktemp(version) for version in ("released", "new")}


@pytest.fixture(scope="module")
def servers(pythons, folders):
    # `serving` names this interpreter, so the shell puts the released one in its place.
    launcher = ["sh", "-c", 'shift; exec "$0" "$@"', str(pythons["released"])]
    flag = "--profile-seconds=3"
    with (
        serving(folders["released"], flag, launcher=launcher) as released,
        serving(folders["new"], flag) as new,
    ):
        (worker,) = released.info()["workers"]
        for pid in (released.process.pid, worker["pid"]):
            assert psutil.Process(pid).cmdline()[0] == str(pythons["released"])
        yield {"released": released, "new": new}
