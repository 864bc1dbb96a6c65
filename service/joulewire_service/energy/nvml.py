"""An NVIDIA card's energy counter, or its integrated power where it has no counter."""

import time
from collections.abc import Callable
from typing import Any

from joulewire_service.energy.meter import SENSOR_ERROR, LostReadingError, Meter, MeterError

_MOST_MIG_INSTANCES = 7
# Since Ampere, most cards give their power as the mean of the last second.
_POWER_AVERAGE_SECONDS = 1.0
_CROSS_CHECK_SECONDS = 5.0


class NvmlMeter(Meter):
    source = "nvml"
    # Polled well above its own rate, to learn when each step happened.
    poll_seconds = 0.02
    update_seconds = 0.1

    def __init__(self, uuid: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        try:
            import pynvml
        except ImportError:
            raise MeterError("nvidia-ml-py is missing; install joulewire[server]") from None
        self._nvml = pynvml
        self._clock = clock
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise MeterError(
                f"NVML did not start: {error}; it comes with NVIDIA's driver, and a container "
                "needs `utility` in NVIDIA_DRIVER_CAPABILITIES"
            ) from None
        try:
            self._probe(uuid)
        except MeterError:
            self.close()
            raise

    def _probe(self, uuid: str | None) -> None:
        nvml = self._nvml
        self._board = self._find_board(uuid)
        self.board_uuid: str = self._call(nvml.nvmlDeviceGetUUID, self._board)
        if milliwatts := self._optional(nvml.nvmlDeviceGetEnforcedPowerLimit):
            self.limit_watts = milliwatts / 1e3
        mig_modes = self._optional(nvml.nvmlDeviceGetMigMode)
        if mig_modes and mig_modes[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            self.tenants = _MOST_MIG_INSTANCES
            self.notes += ("NVML meters the whole board, which other MIG instances share",)

        self._millijoules: int | None = self._optional(nvml.nvmlDeviceGetTotalEnergyConsumption)
        self._time = self._clock()
        self._watts = self._read_watts()
        self.detail = f"the energy counter of {self.board_uuid}"
        if self._millijoules is None:
            if self._watts is None:
                raise MeterError(f"{self.board_uuid} reports neither energy nor power")
            self.detail = f"the integrated power of {self.board_uuid}"
            self.notes += ("the card has no energy counter, so its power was integrated",)
            self.poll_seconds, self.update_seconds = 0.1, 0.0
            self.lag_seconds = _POWER_AVERAGE_SECONDS / 2
        self._standing_notes = self.notes
        self._checked: list[tuple[float, float, float]] = []
        self._check_start = self._time

    def _find_board(self, uuid: str | None) -> Any:
        nvml = self._nvml
        if uuid is None:
            # NVML's indices are not CUDA's, so an index is safe only where there is no choice.
            if (count := self._call(nvml.nvmlDeviceGetCount)) != 1:
                raise MeterError(
                    f"the worker's card has no known UUID and NVML lists {count} cards; "
                    "set CUDA_VISIBLE_DEVICES to a UUID from `nvidia-smi -L`"
                )
            return self._call(nvml.nvmlDeviceGetHandleByIndex, 0)
        handle = self._call(nvml.nvmlDeviceGetHandleByUUID, uuid)
        if uuid.startswith("MIG-"):
            return self._call(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
        return handle

    def read(self) -> float:
        now, watts = self._clock(), self._read_watts()
        integrated = None
        if watts is not None:
            mean_watts = watts if self._watts is None else (watts + self._watts) / 2
            integrated = mean_watts * (now - self._time)
        if self._millijoules is None:
            if integrated is None:
                raise MeterError("the card no longer reports its power")
            self._time, self._watts = now, watts
            return integrated

        millijoules: int = self._call(self._nvml.nvmlDeviceGetTotalEnergyConsumption, self._board)
        counted = (millijoules - self._millijoules) / 1e3
        self._time, self._watts, self._millijoules = now, watts, millijoules
        if counted < 0:
            raise LostReadingError("the counter went down, as it does when the driver is reloaded")
        if watts and integrated:
            self._cross_check(now, counted, integrated, watts)
        return counted

    def _cross_check(self, now: float, counted: float, integrated: float, watts: float) -> None:
        """Widen the bounds for as long as the card's two sensors tell different stories."""
        self._checked.append((counted, integrated, watts))
        if now - self._check_start < _CROSS_CHECK_SECONDS:
            return
        counts, integrals, powers = zip(*self._checked, strict=True)
        self._checked, self._check_start = [], now
        counted, integrated = sum(counts), sum(integrals)
        # Averaged power trails the counter through every change of load, which is no fault.
        trailing = (max(powers) - min(powers)) * _POWER_AVERAGE_SECONDS
        ratio, notes = 1.0, self._standing_notes
        if counted and abs(integrated - counted) > 2 * SENSOR_ERROR * counted + trailing:
            ratio = integrated / counted
            notes += (
                f"the card's counter ({counted:.0f} J) and its integrated power "
                f"({integrated:.0f} J) disagreed lately, so the bounds cover both",
            )
        self.notes = notes
        low, high = Meter.error_factors
        self.error_factors = (low * min(ratio, 1), high * max(ratio, 1))

    def _read_watts(self) -> float | None:
        milliwatts = self._optional(self._nvml.nvmlDeviceGetPowerUsage)
        return None if milliwatts is None else milliwatts / 1e3

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._nvml.NVMLError as error:
            raise MeterError(f"NVML says: {error}; check the card with nvidia-smi") from None

    def _optional(self, query: Callable[[Any], Any]) -> Any:
        try:
            return query(self._board)
        except self._nvml.NVMLError:
            return None

    def close(self) -> None:
        self._call(self._nvml.nvmlShutdown)
