"""Finds the device to run on, and says what it is and what it offers."""

# mypy: allow-untyped-calls

import ctypes
import os
import uuid
from typing import Any

import jax

from joulewire_protocol.errors import UnsupportedError
from joulewire_protocol.options import Precision
from joulewire_service.messages.usage import CPU, Device
from joulewire_service.worker.executors import CPU_PRECISIONS

_REMEDIES = {
    "gpu": "install joulewire[cuda] and check that nvidia-smi sees the card",
    "tpu": "install joulewire[tpu] on a TPU host",
}


def choose(wanted: str) -> Any:
    # JAX reads this when it first looks for devices, and would take 75% of a card's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if wanted == "cpu":
        # Opening an accelerator costs memory on it, and locks a TPU against other processes.
        jax.config.update("jax_platforms", "cpu")
    try:
        return jax.local_devices(backend=None if wanted == "auto" else wanted)[0]
    except RuntimeError as error:
        remedy = _REMEDIES.get(wanted, "repair the accelerator's driver")
        raise UnsupportedError(
            f"JAX found no device for --device {wanted} ({error}); {remedy}, or use --device cpu"
        ) from error


def describe(target: Any) -> Device:
    if target.platform == "cpu":
        return CPU
    if target.platform == "tpu":
        return Device("tpu", target.device_kind)
    return Device("gpu", target.device_kind, _cuda_uuid(target.local_hardware_id))


def precisions(target: Any) -> tuple[Precision, ...]:
    if target.platform == "cpu":
        return CPU_PRECISIONS
    if target.platform == "tpu":
        return ("native", "float32", "bfloat16")
    common: tuple[Precision, ...] = ("native", "float64", "float32")
    # Tensor cores take TF32 and bfloat16 from CUDA's compute capability 8.0 on.
    major = str(getattr(target, "compute_capability", "")).partition(".")[0]
    if major.isdigit() and int(major) >= 8:
        return (*common, "tf32", "bfloat16", "float16")
    return (*common, "float16")


def _cuda_uuid(ordinal: int) -> str | None:
    """Asks CUDA's driver, because NVML numbers cards differently and JAX gives no UUID."""
    handle = ctypes.c_int()
    card, instance = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        if (
            driver.cuDeviceGet(ctypes.byref(handle), ordinal)
            or driver.cuDeviceGetUuid(card, handle)
            or driver.cuDeviceGetUuid_v2(instance, handle)
        ):
            return None
    except (OSError, AttributeError):
        return None
    # The two calls differ only for a MIG instance, which the second one names.
    return f"{'GPU' if card.raw == instance.raw else 'MIG'}-{uuid.UUID(bytes=instance.raw)}"
