"""A server's users and what they have used, as the server and the SDK both see them."""

from datetime import date
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, model_validator

from joulewire_protocol.errors import RequestError
from joulewire_protocol.options import Options
from joulewire_protocol.reports import Method, Part

ADMIN = "admin"
IDLE = "(idle)"  # the key of the row for metered energy that no job was charged for
Grouping = Literal["user", "program", "device", "day"]


class UserLimits(Options):
    max_queued_jobs: Annotated[int, Field(gt=0)] | None = Field(
        default=None, description="Jobs that may wait for a worker."
    )
    max_resident_bytes: ByteSize | None = Field(
        default=None, description="Resident tensors, and submitted jobs' inputs and results."
    )
    max_joules_per_day: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = Field(
        default=None, description="Energy in one UTC day, after which no job starts."
    )


class UsageQuery(Options):
    by: Grouping = Field(default="user", description="What each row stands for.")
    since: date | None = Field(default=None, description="The first UTC day that counts.")
    until: date | None = Field(default=None, description="The last UTC day that counts.")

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
