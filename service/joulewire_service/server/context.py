"""What every part of the server knows about the request that it works for. No HTTP is in it."""

import math
import random
import time

from joulewire_protocol.errors import LimitError
from joulewire_service.server.byte_budget import ByteBudget, Reservation
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings


class RequestContext:
    __slots__ = (
        "_settings", "body_read", "id", "joules", "logged", "of", "patient", "program",
        "reservation", "started", "timeout_seconds", "user",
    )  # fmt: skip

    def __init__(self, settings: Settings, budget: ByteBudget, user: User) -> None:
        self._settings, self.user = settings, user
        self.program: str | None = None  # a name or a digest, once it is known to be valid
        self.joules = 0.0  # that its attempts were charged since its last line in the log
        self.logged = False  # whether the request has ended, though its job may go on
        self.patient = False  # whether its timeout starts only when it has a worker
        self.of: RequestContext | None = None  # the request, if this is one of several calls in it
        self.id = f"{random.getrandbits(64):016x}"
        self.started = self.body_read = time.monotonic()
        self.reservation = Reservation(budget)
        self.timeout_seconds = min(settings.timeout_seconds, settings.max_timeout_seconds)

    @property
    def deadline(self) -> float:
        """On `time.monotonic`. The upload does not count, as its pace is not the server's."""
        return math.inf if self.patient else self.body_read + self.timeout_seconds

    def part(self, number: int) -> "RequestContext":
        """For one of the calls that this request carries."""
        part = RequestContext.__new__(RequestContext)
        part._settings, part.user, part.program = self._settings, self.user, self.program
        part.started, part.body_read = self.started, self.body_read
        part.timeout_seconds, part.reservation = self.timeout_seconds, self.reservation
        part.id, part.of, part.joules = f"{self.id}-{number}", self, 0.0
        part.logged = part.patient = False
        return part

    def wait_patiently(self) -> None:
        self.patient, self.timeout_seconds = True, self._settings.max_timeout_seconds

    def set_timeout(self, seconds: float | None) -> None:
        if seconds is None:
            return
        if seconds > (longest := self._settings.max_timeout_seconds):
            raise LimitError(
                f"the timeout is {seconds:g} s, over the limit max_timeout_seconds={longest:g}; "
                "ask for less, or raise it with the server's --max-timeout-seconds"
            )
        self.timeout_seconds = seconds
