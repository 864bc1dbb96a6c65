"""Programs: named ones, which are durable, and a cache of those known only by digest.

Everyone may run a named program. A cached one, and each of its constants, is its sender's alone.
"""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from joulewire_protocol.accounts import ADMIN
from joulewire_protocol.codecs.message import over_limit
from joulewire_protocol.errors import (
    ForbiddenError,
    LimitError,
    ProgramChangedError,
    ProgramNotFoundError,
    RequestError,
)
from joulewire_protocol.options import check_name
from joulewire_service.messages.channel import ProgramInfo
from joulewire_service.messages.config import BUILT_INS
from joulewire_service.messages.results import Description, Inspection
from joulewire_service.pool.interface import StoredObject
from joulewire_service.pool.shared_memory import Buffer, SharedMemory
from joulewire_service.server.batching import BatchPolicy
from joulewire_service.server.statistics import Statistics
from joulewire_service.server.stores.data_directory import DataDirectory, Entry
from joulewire_service.server.stores.users import User
from joulewire_service.settings import Settings

log = logging.getLogger(__name__)
_COMPARED_BYTES = 2**20


@dataclass(eq=False)
class StoredProgram(StoredObject):
    """An upload that a worker has checked. A constant that it lacks is another upload's."""

    info: ProgramInfo
    upload: StoredObject  # workers cache the program for as long as this lives
    description: Description
    constants: frozenset[str] = frozenset()  # the digests of those that it carries
    missing_constants: tuple[str, ...] = ()
    constant_owners: dict[str, "StoredProgram"] = field(default_factory=dict)
    batching: BatchPolicy | None = None
    unbatchable: str | None = None  # why its config's max_batch_size gave it no policy
    statistics: Statistics = field(default_factory=Statistics)

    @classmethod
    def of(cls, upload: StoredObject, found: Inspection) -> Self:
        assert isinstance(upload.info, ProgramInfo)
        constants, missing = frozenset(found.constants), found.missing_constants
        return cls(upload.info, upload.buffer, upload, found.description, constants, missing)

    def batch(self, policy: BatchPolicy) -> None:
        self.batching = policy
        self.description = replace(self.description, max_batch_size=policy.max_rows)

    @property
    def owner(self) -> str:
        return self.description.owner or ADMIN

    @property
    def batching_note(self) -> str | None:
        return self.batching.stopped if self.batching else self.unbatchable


class DamagedEntry(NamedTuple):
    entry: str  # the file's name
    reason: str


def check_etag(name: str, program: StoredProgram | None, if_match: str | None) -> None:
    if if_match is None:
        return
    if program is None:
        raise ProgramChangedError(f"If-Match was sent, but there is no program {name!r:.150} now")
    if program.description.etag not in if_match and if_match.strip('" ') != "*":
        raise ProgramChangedError(f"{name} has been registered again; read its new etag")


class ProgramStore:
    def __init__(self, settings: Settings, memory: SharedMemory) -> None:
        self._settings, self._memory = settings, memory
        self._directory = DataDirectory(settings.data_dir)
        self._named: dict[str, StoredProgram] = {}
        self._cached: OrderedDict[tuple[User, str], StoredProgram] = OrderedDict()  # by last use
        # From --models, and so never written. Each name has its versions, in rising order.
        self._mounted: dict[str, Sequence[StoredProgram]] = {}
        self.unavailable: dict[str, str] = {}  # why the other names of --models are not served
        self._unloaded: set[str] = set()  # these stay the operator's, to be loaded again
        self._writing = asyncio.Lock()
        self.damaged: list[DamagedEntry] = []
        memory.evict = self._evict_a_large_one
        for entry in self._directory.load(self._report_damage):
            program = self._named[entry.name] = self._restore(entry)
            if max_rows := program.description.max_batch_size:
                program.batch(BatchPolicy(entry.name, max_rows))

    def names(self) -> list[str]:
        return [*BUILT_INS, *sorted({*self._named, *self._mounted} - self._unloaded)]

    def get(self, user: User, name: str) -> StoredProgram | None:
        """The program of a name or digest; None for a built-in, which workers already have."""
        if name in BUILT_INS:
            return None
        if versions := self._mounted.get(name):
            return versions[-1]
        if name not in self._unloaded and (program := self._named.get(name)):
            return program
        if cached := self._cached.get((user, name)):
            self._touch(user, name)
            return cached
        for program in (*self._named.values(), *self._models()):
            if program.description.digest == name:
                return program
        if reason := self.unavailable.get(name):
            raise ProgramNotFoundError(f"the model {name!r} is not served, since {reason}")
        if self._is_damaged(name):
            raise ProgramNotFoundError(
                f"the stored copy of the program {name!r} is damaged; register it again"
            )
        raise ProgramNotFoundError(
            f"there is no program {name!r:.150}; register or send it first, or use one of "
            + ", ".join(self.names()[:10])
        )

    def versions(self, user: User, name: str) -> Sequence[StoredProgram | None]:
        return self._mounted.get(name) or [self.get(user, name)]

    def cached_copy(
        self, user: User, digest: str, codec: str, body: Buffer
    ) -> StoredProgram | None:
        """The program of this digest, if it came as these very bytes and they are few."""
        program = self._cached.get((user, digest))
        if program is None or program.info.codec != codec or len(body.data) > _COMPARED_BYTES:
            return None
        return self.get(user, digest) if bytes(program.buffer.data) == bytes(body.data) else None

    def new_upload(self, codec: str, body: Buffer, *, trusted: bool = False) -> StoredObject:
        trusted |= self._settings.trust_uploads
        upload = StoredObject(ProgramInfo(secrets.token_hex(16), codec, trusted), body)
        self._memory.watch(upload, upload.key)
        return upload

    def cache(self, user: User, program: StoredProgram) -> None:
        """Hold a program by its digest until room is needed; its sender can send it again."""
        missing, owners = set(program.missing_constants), program.constant_owners
        for (sender, _), other in self._cached.items() if missing else ():
            if sender is user:
                owners |= dict.fromkeys(other.constants & missing, other)
                missing -= other.constants
        if missing:
            raise ProgramNotFoundError(f"the server lacks the constant {min(missing)}; send it too")
        self._check_room(self._named, [program, *set(owners.values())])
        digest = program.description.digest
        if not (owners and (user, digest) in self._cached):  # which might own those itself
            self._evict((user, digest))
            self._cached[user, digest] = program
        self._touch(user, digest)
        self._make_room()

    def evict_all_of(self, user: User) -> None:
        for key in [key for key in self._cached if key[0] is user]:
            del self._cached[key]

    def is_mounted(self, name: str) -> bool:
        return name in self._mounted

    def mount(self, name: str, versions: Sequence[StoredProgram]) -> None:
        """In place of that name's earlier versions, at once."""
        self._check_room(self._named, list(versions), replaced=self._mounted.get(name, ()))
        self._memory.pin(versions)
        if name in self._named:
            log.warning("the model %s hides the registered program of that name", name)
        self._mounted[name] = versions
        self.unavailable.pop(name, None)
        self._unloaded.discard(name)
        self._make_room()

    def unmount(self, name: str, reason: str) -> None:
        self._mounted.pop(name, None)
        self.unavailable[name] = reason

    def unload(self, name: str) -> None:
        self.unmount(name, "it was unloaded")
        self._unloaded.add(name)

    def check_mountable(self, name: str) -> None:
        if check_name(name) in BUILT_INS:
            raise RequestError(f"{name} is built in, and cannot be changed; choose another name")

    def check_writable(self, user: User, name: str, if_match: str | None = None) -> None:
        self.check_mountable(name)
        if name in self._mounted or name in self._unloaded:
            raise RequestError(f"{name} is served from the server's --models; choose another name")
        if (program := self._named.get(name)) and not user.may_use(program.owner):
            raise ForbiddenError(
                f"the program {name} belongs to {program.owner}, and only its owner or the "
                "administrator may replace or delete it; choose another name"
            )
        check_etag(name, program, if_match)

    async def register(
        self, user: User, name: str, program: StoredProgram, if_match: str | None
    ) -> None:
        async with self._writing:
            self.check_writable(user, name, if_match)
            owner = self._named[name].owner if name in self._named else user.name
            if owner != ADMIN:
                program.description = replace(program.description, owner=owner)
            others = {other: held for other, held in self._named.items() if other != name}
            if len(others) >= (most := self._settings.max_programs):
                raise over_limit("the number of programs", len(others) + 1, "max_programs", most)
            self._check_room(others, [program])
            self._memory.pin([program])
            description = msgspec.to_builtins(program.description)
            entry = Entry(name, program.info.codec, description, program.buffer.data)
            await asyncio.to_thread(self._directory.write, entry)
            self._named[name] = program
            file_name = self._directory.file_name(name)
            self.damaged = [each for each in self.damaged if each.entry != file_name]
            self._make_room()

    async def delete(self, user: User, name: str, if_match: str | None) -> None:
        if cached := self._cached.get((user, name)):
            check_etag(name, cached, if_match)
            self._evict((user, name))
            return
        if name.startswith("sha256:"):
            self._require_for_deletion(user, name)  # not found, unless it is a named program's
        async with self._writing:
            self.check_writable(user, name, if_match)
            self._require_for_deletion(user, name)
            await asyncio.to_thread(self._directory.delete, name)
            del self._named[name]

    def _require_for_deletion(self, user: User, name: str) -> None:
        try:
            self.get(user, name)
        except ProgramNotFoundError:
            if self._is_damaged(name):
                raise
            raise ProgramNotFoundError(
                f"there is no program {name!r:.150} to delete; check the name against "
                "client.programs() or GET /v1/programs"
            ) from None

    def _is_damaged(self, name: str) -> bool:
        return self._directory.file_name(name) in [each.entry for each in self.damaged]

    def _restore(self, entry: Entry) -> StoredProgram:
        found = Inspection(msgspec.convert(entry.description, Description))
        buffer = self._memory.allocate(len(entry.body))
        buffer.data[:] = entry.body
        program = StoredProgram.of(self.new_upload(entry.codec, buffer), found)
        with suppress(LimitError):
            self._memory.pin([program])
            return program
        # There are more than the limit on open files allows: this one is copied to each worker.
        return StoredProgram.of(self.new_upload(entry.codec, Buffer(entry.body)), found)

    def _touch(self, user: User, digest: str) -> None:
        """Owners of constants count as used after their users, so that those are evicted first."""
        self._cached.move_to_end((user, digest))
        for owner in set(self._cached[user, digest].constant_owners.values()):
            self._cached.move_to_end((user, owner.description.digest))

    def _evict(self, key: tuple[User, str]) -> None:
        if evicted := self._cached.pop(key, None):
            for other, held in list(self._cached.items()):
                if evicted in held.constant_owners.values():
                    self._evict(other)

    def _evict_a_large_one(self) -> bool:
        large = next((key for key, held in self._cached.items() if held.buffer.block), None)
        if large:
            self._evict(large)
        return large is not None

    def _models(self) -> list[StoredProgram]:
        return [program for versions in self._mounted.values() for program in versions]

    def _check_room(
        self,
        named: dict[str, StoredProgram],
        added: list[StoredProgram],
        replaced: Sequence[StoredProgram] = (),
    ) -> None:
        size = _size([*named.values(), *self._models(), *added]) - _size(replaced)
        if size > (limit := self._settings.max_program_bytes):
            raise over_limit("the size of all programs", size, "max_program_bytes", limit)

    def _make_room(self) -> None:
        while self._cached and (
            len(self._cached) > self._settings.max_programs
            or _size([*self._named.values(), *self._models(), *self._cached.values()])
            > self._settings.max_program_bytes
        ):
            self._evict(next(iter(self._cached)))

    def _report_damage(self, path: Path, reason: str) -> None:
        log.warning("skipped the damaged program %s: %s; register it again", path, reason)
        self.damaged.append(DamagedEntry(path.name, reason))


def _size(programs: Sequence[StoredProgram]) -> int:
    return sum(len(program.buffer.data) for program in programs)
