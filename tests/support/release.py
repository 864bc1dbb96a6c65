"""The released commit, installed where the tree's own code cannot be imported."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

RELEASE = "444a2096c434fd4f7d65934f884b90382e12a4c9"
ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools/bin/uv"
# The release needs this function, which conda-forge's Pythons are built without.
_MEMFD = (
    "import os; os.memfd_create = lambda _: __import__('ctypes').CDLL(None).memfd_create(b'', 1)"
)


def output_of(*command):
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def install_release(folder):
    """Gives its interpreter."""
    source, venv = folder / "joulewire.tar.gz", folder / "venv"
    output_of("git", "archive", "--prefix=joulewire/", f"--output={source}", RELEASE)
    output_of(UV, "venv", "-q", "--clear", "-p", sys.executable, venv)
    output_of(UV, "pip", "install", "-q", "-p", venv, "--no-deps", "--compile-bytecode", source)
    # It borrows our dependencies. Python ignores their .pth files, so not our editable install.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if sys.platform == "linux" and not hasattr(os, "memfd_create"):
        (packages / "memfd.pth").write_text(_MEMFD)
    return venv / "bin/python"
