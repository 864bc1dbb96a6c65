"""Turns a request into its successful reply or an error, within the call's timeout."""

import json
import random
import re
import time
from contextlib import closing, suppress
from typing import Any, cast

from joulewire._http.errors import BadGatewayError, error_of_reply, foreign_reply
from joulewire._http.messages import Reply, Request, Steps, Value
from joulewire_protocol.codecs.message import over_limit
from joulewire_protocol.errors import BusyError, DeadlineError, QuotaError

_BUSY_PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 8.0


class Deadline:
    """One call's timeout, which all of its requests share."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self._timeout_seconds = timeout_seconds
        self._started: float | None = None

    def remaining_seconds(self) -> float | None:
        """The timeout of the next request. The first gets all of it, and starts the clock."""
        if self._timeout_seconds is None:
            return None
        if self._started is None:
            self._started = time.monotonic()
            return self._timeout_seconds
        remaining = round(self._timeout_seconds - (time.monotonic() - self._started), 3)
        if remaining <= 0:
            raise DeadlineError(
                f"the timeout of {self._timeout_seconds:g} s passed before the job could start, "
                "while its program was being sent or looked up; try again, or raise the timeout"
            )
        return remaining

    def restate(self, error: DeadlineError) -> None:
        """The server quotes what was left of the timeout; quote what the caller gave."""
        if self._timeout_seconds is not None:
            whole = f"deadline of {self._timeout_seconds:g} s"
            error.args = (re.sub(r"deadline of \S+ s", whole, str(error), count=1),)


def exchange(request: Request) -> Steps[Reply]:
    """The successful reply. A busy server is tried again with backoff, within the timeout."""
    reply: Reply = yield request
    if reply.status < 300:
        return reply
    patience_seconds, pause_seconds = request.timeout_seconds or _BUSY_PATIENCE_SECONDS, 0.0
    while reply.status >= 300:
        error = error_of_reply(reply)
        if isinstance(error, BadGatewayError) and request.chunks:
            yield from _raise_hidden_refusal(request)
        asked = reply.headers.get("retry-after", "")
        pause_seconds = max(
            float(asked) if asked.isdigit() else 1.0,
            min(1.5 * pause_seconds, _LONGEST_PAUSE_SECONDS),
        )
        # Not from the global generator, whose sequence the caller may have seeded.
        jittered_seconds = pause_seconds * random.SystemRandom().uniform(1, 1.5)
        patience_seconds = round(patience_seconds - jittered_seconds, 3)
        if not isinstance(error, BusyError) or patience_seconds <= 0:
            raise error
        yield jittered_seconds
        if request.timeout_seconds is not None:
            request = request._replace(timeout_seconds=patience_seconds)
        reply = yield request
    return reply


def exchange_json(request: Request) -> Steps[Any]:
    reply = yield from exchange(request)
    try:
        return json.loads(reply.body.tobytes())
    except ValueError:
        raise foreign_reply(reply) from None


def waiting_for_room(steps: Steps[Value]) -> Steps[Value]:
    """The same steps, but a request over the user's `max_queued_jobs` waits, within its timeout."""
    reply = None
    with closing(steps):
        while True:
            try:
                step = steps.send(reply)
            except StopIteration as stop:
                return cast(Value, stop.value)
            reply, pause_seconds = (yield step), 0.02
            while isinstance(step, Request) and _is_queue_full(reply):
                if step.timeout_seconds is not None:
                    if (left_seconds := round(step.timeout_seconds - pause_seconds, 3)) <= 0:
                        break
                    step = step._replace(timeout_seconds=left_seconds)
                yield pause_seconds
                reply, pause_seconds = (yield step), min(2 * pause_seconds, 2.0)


def _is_queue_full(reply: Reply) -> bool:
    return reply.status == QuotaError.status and "max_queued_jobs" in str(error_of_reply(reply))


def _raise_hidden_refusal(request: Request) -> Steps[None]:
    """The server refuses a wrong token or too large a body without reading the body, and a proxy
    that is still sending it may report only a 502. A request without a body finds the cause.
    """
    reply: Reply = yield Request("GET", "/v1/info")
    if reply.status in (401, 403):
        raise error_of_reply(reply)
    size = sum(map(len, request.chunks))
    with suppress(ValueError, TypeError, KeyError):  # the reply is the proxy's again
        if size > (limit := json.loads(reply.body.tobytes())["limits"]["max_body_bytes"]):
            raise over_limit("the body's size", size, "max_body_bytes", limit)
