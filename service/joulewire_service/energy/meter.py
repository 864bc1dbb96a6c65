"""What the ledger needs from a hardware counter."""

from abc import ABC, abstractmethod

# NVIDIA's stated accuracy for the cards that have one. No maker states one for RAPL.
SENSOR_ERROR = 0.05


class MeterError(Exception):
    """The meter cannot be read; the message says why, and how to mend it where that is known."""


class LostReadingError(MeterError):
    """The meter works, but the energy since its previous reading cannot be known."""


class Meter(ABC):
    source: str
    detail: str
    poll_seconds: float
    # How old the counter's value can be when it is read.
    update_seconds: float
    # How far the meter's own averaging moves energy in time.
    lag_seconds = 0.0
    # The most that the device can draw, if it says.
    limit_watts: float | None = None
    # How many parties, unknown to the ledger, may be drawing through this meter at once.
    tenants = 1
    # What a reading is multiplied by to bound the truth.
    error_factors = (1 - SENSOR_ERROR, 1 + SENSOR_ERROR)
    # The most that its readings are known to have left out, and when a job last suffered by it.
    missed_joules, missed_at = 0.0, float("-inf")
    # What every report that uses this meter must say.
    notes: tuple[str, ...] = ()

    @abstractmethod
    def read(self) -> float:
        """Joules since the previous read that returned or raised `LostReadingError`."""

    def close(self) -> None:  # noqa: B027 (most meters hold nothing)
        """Release the driver."""
