"""An NVIDIA card's energy counter, or its integrated power where the counter will not do."""

import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from joulewire_service.energy.cross_check import POWER_AVERAGE_SECONDS, CrossCheck, Gap
from joulewire_service.energy.meter import SENSOR_ERROR, LostReadingError, Meter, MeterError

# For a card that does not tell its power limit.
MOST_CARD_WATTS = 1000.0
_MOST_MIG_INSTANCES = 7
_UPDATE_SECONDS = 0.1
# The counter is polled well above its own rate, to learn when each step happened.
_POLL_SECONDS = 0.02
# But on some cards each read loses about 10 ms of energy, which is 1% at this pace.
_SPARING_SECONDS = 1.0
# A counter that loses less than this to polling stays within the sensor's bounds.
_POLLED_TOLERANCE = 0.04
_WIDEST_FACTOR = 100.0


class _Mode(Enum):
    TRIAL = auto()  # from power, until the polled counter has agreed with it
    COUNTER = auto()
    SPARING = auto()  # from power, since the polled counter did not agree; it is seldom read
    DISPUTED = auto()  # from the counter, since polling was not why the two differ
    POWER = auto()  # there is no counter, or it stands still


_FROM_COUNTER = _Mode.COUNTER, _Mode.DISPUTED


class NvmlMeter(Meter):
    source = "nvml"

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

        millijoules: int | None = self._optional(nvml.nvmlDeviceGetTotalEnergyConsumption)
        self._millijoules, self._watts = millijoules or 0, self._read_watts()
        self._first_watts = self._watts
        self._time = self._counter_time = self._clock()
        self._integrated: float | None = None  # since the counter last moved
        self._ratios = [1.0]  # of the counter to integrated power: the least and the most in doubt
        self._standing_notes = self.notes
        if millijoules is not None:
            self._enter(_Mode.TRIAL if self._watts else _Mode.COUNTER)
        elif self._watts:
            self._enter(_Mode.POWER, "the card has no energy counter, so its power was integrated")
        else:
            raise MeterError(f"{self.board_uuid} reports neither energy nor power")

    def _enter(self, mode: _Mode, *notes: str) -> None:
        self._mode, self.notes = mode, self._standing_notes + notes
        counting, polled = mode in _FROM_COUNTER, mode not in (_Mode.SPARING, _Mode.POWER)
        sensor = "energy counter" if polled else "integrated power"
        self.detail = f"the {sensor} of {self.board_uuid}"
        self.poll_seconds = _POLL_SECONDS if polled else _UPDATE_SECONDS
        self.update_seconds = _UPDATE_SECONDS if counting else 0.0
        self.lag_seconds = 0.0 if counting else POWER_AVERAGE_SECONDS / 2
        self._check = CrossCheck(
            _POLLED_TOLERANCE if polled else 2 * SENSOR_ERROR,
            self.limit_watts or MOST_CARD_WATTS,
            self.poll_seconds,
            self._watts,
        )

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
        now, watts, mode = self._clock(), self._read_watts(), self._mode
        if not watts and mode in (_Mode.SPARING, _Mode.POWER):
            raise MeterError("the card no longer reports its power")
        due = mode is not _Mode.SPARING or now - self._counter_time >= _SPARING_SECONDS
        counted = self._read_counter(now) if due and mode is not _Mode.POWER else None
        integrated = (watts + (self._watts or watts)) / 2 * (now - self._time)
        self._time, self._watts = now, watts
        if not watts or (counted or 0) < 0:
            self._integrated = None
        elif self._integrated is None:
            self._integrated = 0.0 if counted is not None else None
        else:
            self._integrated += integrated
            # A counter that loses enough never moves.
            stuck = self._integrated > watts * _SPARING_SECONDS
            if counted or (counted is not None and stuck):
                self._compare(counted, self._integrated, watts)
                self._integrated = 0.0
        if counted is None or (watts and mode not in _FROM_COUNTER):
            return integrated
        if counted < 0:
            raise LostReadingError("the counter went down, as it does when the driver is reloaded")
        return counted

    def _read_counter(self, now: float) -> float:
        millijoules: int = self._call(self._nvml.nvmlDeviceGetTotalEnergyConsumption, self._board)
        counted = (millijoules - self._millijoules) / 1e3
        self._millijoules, self._counter_time = millijoules, now
        return counted

    def _compare(self, counted: float, integrated: float, watts: float) -> None:
        if counted > integrated + 2 * MOST_CARD_WATTS * _SPARING_SECONDS:
            return  # a jump, which says nothing of the steps around it
        gap = self._check.add(counted, integrated, watts)
        if gap and not gap.counted and self._mode is _Mode.SPARING:
            self.error_factors = Meter.error_factors
            self._enter(_Mode.POWER, "the card's counter stands still, so its power was integrated")
        elif gap:
            self._distrust(gap)
        elif self._mode is _Mode.TRIAL and self._check.agrees():
            # Power had yet to show the last of any rise since the start, and now never will.
            self.missed_joules += max(watts - self._first_watts, 0.0) * POWER_AVERAGE_SECONDS
            self._enter(_Mode.COUNTER)
        elif self._mode is _Mode.SPARING and self._ratios != [1] and self._check.agrees():
            self._ratios = [1.0]
            self.error_factors = 1 - 2 * SENSOR_ERROR, 1 + 2 * SENSOR_ERROR
            self.notes = (
                *self._standing_notes,
                "the card's counter loses energy when it is polled, so its power was integrated",
            )

    def _distrust(self, gap: Gap) -> None:
        """Until it is known which sensor is right, the bounds cover both, whichever was used."""
        if self._mode is _Mode.COUNTER:
            # The gap began when the counter's lead, of up to a second, had been used up.
            shortfall = max(gap.integrated - gap.counted, 0.0)
            self.missed_joules += shortfall + gap.peak_watts * POWER_AVERAGE_SECONDS
            self.missed_at = self._time
        ratios = [*self._ratios, max(gap.counted / gap.integrated, 1 / _WIDEST_FACTOR)]
        self._ratios = least, most = [min(ratios), max(ratios)]
        self.error_factors = (1 - SENSOR_ERROR) * least / most, (1 + SENSOR_ERROR) * most / least
        self._enter(
            _Mode.SPARING if self._mode in (_Mode.TRIAL, _Mode.COUNTER) else _Mode.DISPUTED,
            f"the card's counter ({gap.counted:.0f} J) and its integrated power "
            f"({gap.integrated:.0f} J) disagreed, so the bounds cover both",
        )

    def _read_watts(self) -> float:
        """Zero if the card does not say."""
        milliwatts: int = self._optional(self._nvml.nvmlDeviceGetPowerUsage) or 0
        return milliwatts / 1e3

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
