"""The server's log: one line for each event, as text or JSON, on standard error."""

import json
import logging
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

_TEXT_LINE = "{} INFO {id} {method} {path!a} {status} {code} {seconds:.4f}s"
_TEXT_LINE += " user={user} program={program} joules={joules:.4g}"
_requests: Literal["text", "json"] | None = None  # the format of their lines, if they have any


@lru_cache(1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _stamp(seconds: float) -> str:
    return f"{_second(int(seconds))}.{int(seconds % 1 * 1000):03d}Z"


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{_stamp(record.created)} {record.levelname} {record.message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _stamp(record.created), "level": record.levelname.lower()}
        line["message"] = record.getMessage()
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(log_format: str, level: str) -> None:
    global _requests
    _requests = None if level != "info" else "json" if log_format == "json" else "text"
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("joulewire_service").setLevel(level.upper())


def log_request(now: float, **fields: Any) -> None:
    """Written directly, as `logging` would be an eighth of the server's work on a small call."""
    if _requests is None:
        return
    if _requests == "json":
        line = json.dumps({"time": _stamp(now), "level": "info"} | fields)
    else:  # the path is quoted and escaped, since a client chose it
        line = _TEXT_LINE.format(_stamp(now), **fields)
    with suppress(OSError):  # a full disk or a closed pipe must not fail requests
        sys.stderr.write(f"{line}\n")
