import os

import pytest

from joulewire_service import system
from joulewire_service.settings import load


def test_shared_memory_without_linux(monkeypatch):
    monkeypatch.setattr(system, "LINUX", False)
    descriptor = system.anonymous_file(4096)
    assert (os.fstat(descriptor).st_size, os.fstat(descriptor).st_nlink) == (4096, 0)
    os.close(descriptor)
    assert system.cpu_count() >= 1


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1073741824\n", "cpu.max": "50000 100000\n"},
        {
            "memory/memory.limit_in_bytes": "1073741824",
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_defaults_follow_a_containers_limits(tmp_path, monkeypatch, files):
    monkeypatch.setattr(system, "CGROUP_DIR", tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (system.cpu_count(), load().memory_bytes) == (1, 2**29)
