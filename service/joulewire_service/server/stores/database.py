"""A SQLite file in the data directory, used from a thread of its own so that no request waits."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar

from joulewire_protocol.errors import StorageError

_FORMAT = 1
_Value = TypeVar("_Value")


class Database:
    """It is opened at the first use that can, so a mended disk or file needs no restart.

    With the journal `wal`, a commit does not wait for the disk. With `delete` it does, and the
    file can be read even when the disk is full.
    """

    def __init__(self, path: Path, schema: str, journal: Literal["wal", "delete"]) -> None:
        self.path, self._schema, self._journal = path, schema, journal
        self._connection: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, path.stem)

    def read_at_start(self, query: str, *parameters: object) -> list[Any]:
        """Blocks. A file that does not exist has no rows, and is not made."""
        if not self.path.exists():
            return []
        return self._transact(lambda connection: connection.execute(query, parameters).fetchall())

    def run(self, work: Callable[[sqlite3.Connection], _Value]) -> asyncio.Future[_Value]:
        """As one transaction, after those that were asked for earlier."""
        return asyncio.wrap_future(self._thread.submit(self._transact, work))

    def execute(self, statement: str, *parameters: object) -> asyncio.Future[int]:
        return self.run(lambda connection: connection.execute(statement, parameters).rowcount)

    def close(self) -> None:
        self._thread.shutdown()
        self._disconnect()

    def _transact(self, work: Callable[[sqlite3.Connection], _Value]) -> _Value:
        try:
            with self._connection or self._connect() as connection:
                return work(connection)
        except sqlite3.Error as error:
            remedy = "free some space there, and check that the server may write it"
            if type(error) is sqlite3.DatabaseError:
                self._disconnect()
                remedy = "restore it from a backup, or move it away to start afresh"
            raise StorageError(
                f"cannot use {self.path.name} in the data directory: {error}; {remedy}"
            ) from error

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, check_same_thread=False)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found > _FORMAT:
            raise StorageError(
                f"{self.path.name} in the data directory has format {found}; "
                "upgrade joulewire to read it"
            )
        if not found:
            connection.executescript(
                f"PRAGMA journal_mode = {self._journal}; BEGIN IMMEDIATE; {self._schema}; "
                f"PRAGMA user_version = {_FORMAT}; COMMIT"
            )
        connection.execute("PRAGMA temp_store = MEMORY")  # a query needs no room on the disk
        if self._journal == "wal":
            connection.execute("PRAGMA synchronous = NORMAL")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
