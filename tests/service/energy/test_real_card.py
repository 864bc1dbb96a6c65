"""The ledger and the profile against a card's counter and its power, read from outside them.

Each test also runs on a simulated card, so that its code has run before it meets a real one.
"""

import asyncio
import os
import time

import numpy as np
import pynvml
import pytest

from gpu_check.checks.energy import COUNTER_TOLERANCE, POWER_TOLERANCE
from gpu_check.sensors import measuring
from gpu_check.simulated_card import simulated_nvml
from joulewire_service.energy import open_ledger
from joulewire_service.messages.results import Trial
from joulewire_service.messages.usage import Device, Stopwatch, Usage
from joulewire_service.profiling.benchmark import profile


class Matmul:
    """A large product on the only card."""

    platform, size, long_seconds = "gpu", 8192, 8
    settle_seconds = 5  # for the meter to learn whether this card's counter can be polled

    def __init__(self):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount() != 1 or jax.default_backend() != self.platform:
            pytest.skip("needs exactly one card, and JAX on it")
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        self.device = Device("gpu", "card", pynvml.nvmlDeviceGetUUID(self.handle))
        matrix = np.random.default_rng(0).random((self.size, self.size), np.float32)
        self._matrix = jax.device_put(matrix)
        self._product = jax.jit(lambda matrix: matrix @ matrix)
        self._call(1)
        self.call_seconds = self.run(10).run.seconds / 10

    def _call(self, count):
        for _ in range(count):
            self._product(self._matrix).block_until_ready()

    def run(self, count):
        stopwatch = Stopwatch()
        self._call(count)
        return Usage(self.device, stopwatch.stop())

    def calls_in(self, seconds):
        return int(seconds / self.call_seconds)


class Runner:
    def __init__(self, matmul, ledger):
        self._matmul, self._ledger = matmul, ledger

    async def warm_up(self, executor, precision, limit_seconds):
        matmul = self._matmul
        return Trial(matmul.device, "0", 2 * matmul.size**3, matmul.call_seconds)

    async def repeat(self, executor, precision, count):
        scope, usage = self._ledger.begin(), self._matmul.run(count)
        return usage, self._ledger.finish(scope, usage, 0, steady=True)


class SimulatedMatmul(Matmul):
    """A call takes 10 ms, however busy the CPU is."""

    platform, size, long_seconds = "cpu", 8, 3
    settle_seconds = 1

    def _call(self, count):
        end = time.monotonic() + count * 0.01
        super()._call(1)
        time.sleep(max(end - time.monotonic(), 0))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("real", marks=pytest.mark.gpu),
        pytest.param("simulated", marks=pytest.mark.slow),
    ],
)
def matmul(request):
    if request.param == "real":
        yield Matmul()
    else:
        with simulated_nvml():
            yield SimulatedMatmul()


@pytest.fixture
def ledger(matmul, tmp_path):
    # With no watts for the host, every figure is the card's alone.
    ledger = open_ledger(
        [matmul.device], powercap_dir=tmp_path, cpu_watts=0, accelerator_watts=None
    )
    time.sleep(matmul.settle_seconds)
    print(ledger.describe())
    yield ledger
    ledger.close()


def assert_agrees(joules, reading):
    print(f"ours: {joules:.1f} J; the card's: {reading}")
    assert joules == pytest.approx(reading.counter_joules, rel=COUNTER_TOLERANCE)
    assert joules == pytest.approx(reading.integrated_joules, rel=POWER_TOLERANCE)


def test_a_long_job_agrees_with_the_counter_and_the_power(matmul, ledger):
    # The card's power is the mean of the last second, so the load must start before the reading.
    ledger.finish(ledger.begin(), matmul.run(matmul.calls_in(1.5)), 0)
    with measuring(matmul.handle) as reading:
        scope = ledger.begin()
        energy = ledger.finish(scope, matmul.run(matmul.calls_in(matmul.long_seconds)), 0)
    assert_agrees(energy.joules, reading)
    assert energy.method == "measured"
    assert energy.low_joules <= reading.counter_joules <= energy.high_joules


def test_a_profile_agrees_with_the_counter_and_the_power(matmul, ledger):
    options = {"tolerance": None, "time_limit_seconds": 60, "on_progress": lambda *_: None}
    [row] = asyncio.run(
        profile(ledger, [("xla", "native")], Runner(matmul, ledger), **options)
    ).rows
    count = matmul.calls_in(matmul.long_seconds)
    with measuring(matmul.handle) as reading:
        matmul.run(count)
    assert_agrees(row.joules * count, reading)
    assert row.method == "measured"
