"""What an engine needs from the process that it runs in."""

from collections.abc import Sequence
from typing import Protocol

from joulewire_protocol.tensors import Array
from joulewire_service.messages.channel import Importing, ObjectInfo, Ready


class Host(Protocol):
    def fetch(self, keys: Sequence[str]) -> list[tuple[ObjectInfo, Array]]:
        """Objects that the server stores. Their bytes last until they are forgotten."""

    def allocate(self, size: int) -> Array:
        """Aligned, stale bytes in which a result reaches the server without a copy."""

    def announce(self, message: Importing | Ready) -> None: ...

    def begin_preparing(self) -> None:
        """Say that parsing or compiling has begun, unless that has been said."""

    def end_preparing(self) -> None:
        """If it had begun, say that it is over. Raises if the task is no longer wanted."""
