"""Resident tensors. One goes only when it is deleted, or has been idle for the stated time."""

import time
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulewire_protocol.codecs.message import over_limit
from joulewire_protocol.errors import QuotaError, TensorNotFoundError
from joulewire_service.messages.results import TensorInfo
from joulewire_service.pool.interface import StoredObject
from joulewire_service.pool.shared_memory import Buffer, SharedMemory
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings


@dataclass(eq=False)
class StoredTensor(StoredObject):
    info: TensorInfo
    owner: User
    holders: int = 1  # the store, and submitted jobs; its bytes count while there is one


@dataclass(eq=False)
class _HeldBuffer:
    buffer: Buffer


class Holding(NamedTuple):
    """A submitted job's inputs or its result, which count as resident."""

    user: User
    size: int
    buffers: Sequence[_HeldBuffer]
    tensors: Sequence[StoredTensor]


class TensorStore:
    def __init__(self, settings: Settings, memory: SharedMemory) -> None:
        self._settings, self._memory = settings, memory
        self._tensors: OrderedDict[str, tuple[StoredTensor, float]] = OrderedDict()  # by last use
        self.total_bytes = 0

    def __len__(self) -> int:
        return len(self._tensors)

    def check_room(self, user: User, count: int, size: int) -> None:
        self.expire()
        if user.removed:
            raise user.removal()
        own_limit = user.limits.max_resident_bytes
        if own_limit is not None and user.resident_bytes + size > own_limit:
            raise QuotaError(
                f"{user.name} holds {user.resident_bytes} bytes on the server and needs {size} "
                f"more, but the limit is max_resident_bytes={own_limit}; it lifts when enough "
                "tensors are deleted, or submitted jobs cancelled, which deletes their results"
            )
        for value, subject, setting in (
            (self.total_bytes + size, "the size of all resident tensors", "max_resident_bytes"),
            (len(self) + count, "the number of resident tensors", "max_resident_tensors"),
        ):
            if value > (limit := getattr(self._settings, setting)):
                raise over_limit(f"unless some are deleted, {subject}", value, setting, limit)

    def add(
        self,
        user: User,
        infos: Sequence[TensorInfo],
        buffers: Sequence[Buffer],
        but: Container[int] = (),
    ) -> None:
        """Keep all of these tensors, but for those at some positions, or none."""
        added = [StoredTensor(*each, user) for each in zip(infos, buffers, strict=True)]
        for stored in added:  # even if it is not kept, since a device may hold a copy
            self._memory.watch(stored, stored.key)
        added = [stored for index, stored in enumerate(added) if index not in but]
        size = sum(len(stored.buffer.data) for stored in added)
        self.check_room(user, len(added), size)
        self._memory.pin(added)
        self._count(user, size)
        for stored in added:
            self._tensors[stored.key] = stored, time.monotonic()

    def hold(
        self, user: User, buffers: Sequence[Buffer], other_bytes: int, ids: Iterable[str] = ()
    ) -> Holding:
        tensors, held = [self.get(user, each) for each in ids], list(map(_HeldBuffer, buffers))
        size = other_bytes + sum(len(buffer.data) for buffer in buffers)
        self.check_room(user, 0, size)
        self._memory.pin(held)
        self._count(user, size)
        for stored in tensors:
            stored.holders += 1
        return Holding(user, size, held, tensors)

    def let_go(self, holding: Holding) -> None:
        self._count(holding.user, -holding.size)
        for stored in holding.tensors:
            self._lose_holder(stored)

    def get(self, user: User, tensor_id: str) -> StoredTensor:
        """Another user's tensor is refused in the same words as one that does not exist."""
        self.expire()
        if not self._has(user, tensor_id):
            raise TensorNotFoundError(
                f"there is no resident tensor {tensor_id!r:.80}: it was deleted, lay unused for "
                f"tensor_idle_seconds={self._settings.tensor_idle_seconds:g}, is another user's, "
                "or the server has restarted; put it again"
            )
        stored, _ = self._tensors.pop(tensor_id)
        self._tensors[tensor_id] = stored, time.monotonic()
        return stored

    def delete(self, user: User, tensor_id: str) -> None:
        self._remove(self.get(user, tensor_id))

    def release(self, user: User, ids: Iterable[str]) -> None:
        """Deletes those that exist."""
        for tensor_id in ids:
            if self._has(user, tensor_id):
                self._remove(self._tensors[tensor_id][0])

    def listing(self, user: User) -> list[TensorInfo]:
        self.expire()
        return [stored.info for stored, _ in self._tensors.values() if stored.owner is user]

    def expire(self) -> None:
        oldest_allowed = time.monotonic() - self._settings.tensor_idle_seconds
        while self._tensors:
            stored, used = next(iter(self._tensors.values()))
            if used >= oldest_allowed:
                return
            self._remove(stored)

    def _has(self, user: User, tensor_id: str) -> bool:
        found = self._tensors.get(tensor_id)
        return found is not None and user.may_use(found[0].owner.name)

    def _remove(self, stored: StoredTensor) -> None:
        del self._tensors[stored.key]
        self._lose_holder(stored)

    def _lose_holder(self, stored: StoredTensor) -> None:
        stored.holders -= 1
        if not stored.holders:
            self._count(stored.owner, -len(stored.buffer.data))

    def _count(self, user: User, size: int) -> None:
        self.total_bytes += size
        user.resident_bytes += size
