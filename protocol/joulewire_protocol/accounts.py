"""A server's users and what they have used, as the server and the SDK both see them."""

import re
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, model_validator

from joulewire_protocol.errors import RequestError
from joulewire_protocol.options import Options
from joulewire_protocol.reports import Method, Part

ADMIN = "admin"
IDLE = "(idle)"  # the key of the row for metered energy that no job was charged for
Grouping = Literal["user", "program", "device", "day"]


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _joules(value: object) -> object:
    try:
        return float(value) if isinstance(value, str) else _no_truth_value(value)
    except ValueError:
        raise ValueError("give joules as a plain number; a kWh is 3.6e6") from None


def _iso_day(value: object) -> object:
    """Pydantic alone would take digits for a Unix time."""
    if type(value) is date or (isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value)):
        return value
    raise ValueError("give a UTC day, such as 2027-01-31")


_Number = BeforeValidator(_no_truth_value)
_Day = Annotated[date, BeforeValidator(_iso_day)]


class UserLimits(Options):
    max_queued_jobs: Annotated[int, _Number, Field(gt=0)] | None = Field(
        default=None, description="Jobs that may wait for a worker."
    )
    max_resident_bytes: Annotated[ByteSize, _Number] | None = Field(
        default=None, description="Resident tensors, and submitted jobs' inputs and results."
    )
    max_joules_per_day: (
        Annotated[float, BeforeValidator(_joules), Field(ge=0, allow_inf_nan=False)] | None
    ) = Field(default=None, description="Energy in one UTC day, after which no job starts.")


class UsageQuery(Options):
    by: Grouping = Field(default="user", description="What each row stands for.")
    since: _Day | None = Field(default=None, description="The first UTC day that counts.")
    until: _Day | None = Field(default=None, description="The last UTC day that counts.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise RequestError(f"since={self.since} is after until={self.until}; swap them")
        return self


class UsageRow(Part):
    """`joules` and `high_joules` are None if a device in it has neither a meter nor a model."""

    key: str
    jobs: int
    joules: float | None
    low_joules: float
    high_joules: float | None
    method: Method
    grams_co2: float | None = None  # with the server's --grams-per-kwh
    cost: float | None = None  # with its --price-per-kwh
