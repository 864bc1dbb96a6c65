"""A request, its reply, and the generators through which the SDK's calls exchange them."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from joulewire_protocol.tensors import Array

Headers: TypeAlias = tuple[tuple[str, str], ...]


class Request(NamedTuple):
    method: str
    path: str  # with its query, but for `timeout`
    headers: Headers = ()
    chunks: Sequence[bytes | memoryview] = ()
    timeout_seconds: float | None = None
    returns_failure: bool = False  # if there is no reply, the steps are sent the `ConnectError`

    def target(self) -> str:
        """The path and the whole query. The server queues no GET, so that takes no timeout."""
        if self.timeout_seconds is None or self.method == "GET":
            return self.path
        seconds = str(self.timeout_seconds).replace("+", "")
        return f"{self.path}{'&' if '?' in self.path else '?'}timeout={seconds}"


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # names are in lower case
    body: Array


Value = TypeVar("Value")
# A call that does no I/O itself, so that a blocking or an async transport can drive it. It yields
# either a request, and is then sent the reply, or a number of seconds to wait.
Steps: TypeAlias = Generator[Request | float, Any, Value]
