"""The server's log: one line for each event, as text or JSON, on standard error."""

import json
import logging
from typing import Any

_requests = logging.getLogger("joulewire_service.requests")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": self.formatTime(record), "level": record.levelname.lower()}
        line |= record.args if isinstance(record.args, dict) else {"message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(log_format: str, level: str) -> None:
    # What the logging HOWTO says to turn off, as none of it is printed.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("joulewire_service").setLevel(level.upper())


def log_request(**fields: Any) -> None:
    """The path is quoted and escaped, since a client chose it."""
    _requests.info("%(id)s %(method)s %(path)a %(status)d %(code)s %(seconds).4fs", fields)
