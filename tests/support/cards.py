"""A stand-in for CUDA's driver that only counts cards. Workers on them run on the CPU."""

import shutil
import subprocess

import psutil
import pytest


def fake_driver(folder, count):
    """Gives the value of LD_LIBRARY_PATH under which there are that many cards."""
    if not shutil.which("cc") or shutil.which("nvidia-smi"):
        pytest.skip("a fake driver needs a C compiler, and no real one")
    source = f"""
        int cuInit(unsigned flags) {{ return 0; }}
        int cuDeviceGetCount(int *count) {{ *count = {count}; return 0; }}
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder)


def cards_of(workers):
    environments = [psutil.Process(worker["pid"]).environ() for worker in workers]
    return sorted(each["CUDA_VISIBLE_DEVICES"] for each in environments)
