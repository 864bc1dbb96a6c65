"""The data directory, where named programs outlive the server.

    format          the version of this layout
    programs/HASH   one entry for each name; HASH is the name's SHA-256, so no name is a path
    compiled/       XLA's cache, which may be deleted at any time
    *.sqlite3       the users and the accounts, which carry their own versions

An entry is a bundle whose one tensor is the program as it was uploaded.
"""

import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from joulewire_protocol.atomic import PARTIAL_SUFFIX, replacing
from joulewire_protocol.codecs import Message, bundle
from joulewire_protocol.errors import JoulewireError, PayloadError, StorageError

log = logging.getLogger(__name__)
_FORMAT = b"1\n"
_ABANDONED_SECONDS = 600


class Entry(NamedTuple):
    name: str
    codec: str
    description: dict[str, Any]
    body: memoryview

    def checksum(self) -> str:
        digest = hashlib.sha256(to_json([self.name, self.codec, self.description]))
        digest.update(self.body)
        return digest.hexdigest()


class DataDirectory:
    def __init__(self, root: Path) -> None:
        self._programs = root / "programs"
        marker = root / "format"
        try:
            for path in (root, *root.parents):
                if path.exists() and not path.is_dir():
                    raise StorageError(f"{'it' if path == root else path} is a file, not a folder")
            root.mkdir(0o700, parents=True, exist_ok=True)
            if not marker.exists():
                with replacing(marker) as file:
                    file.write(_FORMAT)
            if (found := marker.read_bytes()) != _FORMAT:
                raise StorageError(
                    f"its format is {found.strip()!r:.20}; upgrade joulewire to read it"
                )
            self._programs.mkdir(exist_ok=True)
            _warn_if_shared(root)
        except (OSError, StorageError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StorageError(
                f"cannot use the data directory {root}: {reason}. Name another folder with "
                "--data-dir or JOULEWIRE_DATA_DIR"
            ) from error

    def load(self, on_damaged: Callable[[Path, str], None]) -> Iterator[Entry]:
        """Every sound entry. A damaged one is reported and left where it is."""
        for path in sorted(self._programs.iterdir()):
            try:
                if path.suffix != PARTIAL_SUFFIX:
                    yield self._read(path)
                elif time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
            except OSError as error:
                on_damaged(path, str(error.strerror))
            except JoulewireError as error:
                on_damaged(path, str(error))

    def write(self, entry: Entry) -> None:
        fields = entry._asdict() | {"checksum": entry.checksum()}
        del fields["body"]
        body = np.frombuffer(entry.body, np.uint8)
        with replacing(self._path(entry.name)) as file:
            file.writelines(bundle.encode(Message([body], fields=fields)))
        self._commit()

    def delete(self, name: str) -> None:
        self._commit(removing=self._path(name))

    def _commit(self, removing: Path | None = None) -> None:
        try:
            if removing:
                removing.unlink(missing_ok=True)
            descriptor = os.open(self._programs, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise StorageError(f"cannot update the data directory: {error.strerror}") from error

    @staticmethod
    def file_name(name: str) -> str:
        return hashlib.sha256(name.encode(errors="replace")).hexdigest()

    def _path(self, name: str) -> Path:
        return self._programs / self.file_name(name)

    def _read(self, path: Path) -> Entry:
        message = bundle.decode(path.read_bytes())
        fields: Any = [message.fields.get(key) for key in ("name", "codec", "description")]
        body = np.ascontiguousarray(message.only_array("an entry")).reshape(-1).view(np.uint8)
        entry = Entry._make([*fields, body.data])
        if entry.checksum() != message.fields.get("checksum") or path != self._path(entry.name):
            raise PayloadError(f"the entry for {entry.name!r:.130} does not match its checksum")
        return entry


def _warn_if_shared(root: Path) -> None:
    """Each server holds a shared lock until it exits, so only a lone one can get the whole lock."""
    descriptor = os.open(root, os.O_RDONLY)
    with suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning(
                "another server uses the data directory %s: neither sees the programs and users "
                "that the other adds until it restarts; give each its own --data-dir",
                root,
            )
        fcntl.flock(descriptor, fcntl.LOCK_SH)
