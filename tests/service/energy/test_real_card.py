"""The ledger and the profile against a real card's counter, read from outside them."""

import asyncio
import os
import time

import numpy as np
import pynvml
import pytest

from joulewire_service.energy import open_ledger
from joulewire_service.profiling import Trial, profile
from joulewire_service.usage import Device, Stopwatch, Usage

pytestmark = pytest.mark.gpu
SIZE = 8192


class Matmul:
    """A large product on the only card, with that card's raw counter."""

    def __init__(self):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount() != 1 or jax.default_backend() != "gpu":
            pytest.skip("needs exactly one card, and JAX on it")
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        self.device = Device("gpu", "card", pynvml.nvmlDeviceGetUUID(self._handle))
        self._matrix = jax.device_put(np.random.default_rng(0).random((SIZE, SIZE), np.float32))
        self._product = jax.jit(lambda matrix: matrix @ matrix)
        self.run(1)
        self.call_seconds = self.run(10).run.seconds / 10

    def run(self, count):
        stopwatch = Stopwatch()
        for _ in range(count):
            self._product(self._matrix).block_until_ready()
        return Usage(self.device, stopwatch.stop())

    def counter_joules(self):
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1e3

    async def warm_up(self, executor, precision):
        return Trial(self.device, 0.0, 2 * SIZE**3, self.call_seconds)

    async def repeat(self, executor, precision, count):
        return self.run(count)


@pytest.fixture(scope="module")
def matmul():
    return Matmul()


@pytest.fixture
def ledger(matmul, tmp_path):
    time.sleep(1)
    # With no watts for the host, every figure is the card's alone.
    ledger = open_ledger(
        [matmul.device], powercap_dir=tmp_path, cpu_watts=0, accelerator_watts=None
    )
    yield ledger
    ledger.close()


def test_a_long_job_agrees_with_the_counter(matmul, ledger):
    before, ticket = matmul.counter_joules(), ledger.begin()
    energy = ledger.finish(ticket, matmul.run(int(8 / matmul.call_seconds)), 0)
    counted = matmul.counter_joules() - before
    assert energy["method"] == "measured"
    assert energy["joules"] == pytest.approx(counted, rel=0.05)
    assert energy["low_joules"] <= counted <= energy["high_joules"]


def test_a_profile_agrees_with_the_counter(matmul, ledger):
    options = {"tolerance": None, "time_limit_seconds": 60, "on_progress": lambda *_: None}
    [row] = asyncio.run(profile(ledger, [("xla", "native")], matmul, **options)).rows
    count, before = int(8 / matmul.call_seconds), matmul.counter_joules()
    matmul.run(count)
    assert row.method == "measured"
    assert row.joules == pytest.approx((matmul.counter_joules() - before) / count, rel=0.05)
