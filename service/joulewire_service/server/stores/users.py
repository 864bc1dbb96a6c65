"""The users, their limits and their tokens, of which only hashes are kept."""

import asyncio
import hashlib
import secrets
from dataclasses import dataclass, field

from joulewire_protocol.accounts import ADMIN, UserLimits
from joulewire_protocol.errors import (
    AuthenticationError,
    ForbiddenError,
    NotFoundError,
    RequestError,
)
from joulewire_protocol.options import check_name
from joulewire_service.server.stores.database import Database
from joulewire_service.settings import Settings

_SCHEMA = """
CREATE TABLE IF NOT EXISTS users (name TEXT PRIMARY KEY, token_sha256 BLOB, limits TEXT)
"""


@dataclass(eq=False, slots=True)
class User:
    name: str
    limits: UserLimits = field(default_factory=UserLimits.model_construct)
    removed: bool = False
    resident_bytes: int = 0

    @property
    def is_admin(self) -> bool:
        return self.name == ADMIN

    def may_use(self, owner: str) -> bool:
        return self.name in (owner, ADMIN)

    def require_admin(self, action: str) -> None:
        if not self.is_admin:
            raise ForbiddenError(
                f"only the administrator may {action}, and this token is {self.name}'s; "
                "use the JOULEWIRE_TOKEN that the server was started with"
            )

    def removal(self) -> AuthenticationError:
        return AuthenticationError(
            f"the user {self.name} was removed; ask the administrator for a new token"
        )


NOBODY = User("-", removed=True)  # a request's user, until its token has been checked


class UserStore:
    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings.data_dir / "users.sqlite3", _SCHEMA, "delete")
        self.admin = User(ADMIN)
        self._by_hash: dict[bytes, User] = {}
        self._writing = asyncio.Lock()
        self._has_token = settings.token is not None
        for name, token_hash, limits in self.database.read_at_start("SELECT * FROM users"):
            self._by_hash[token_hash] = User(name, UserLimits.model_validate_json(limits))
        if settings.token:
            self._by_hash[_hash(settings.token.get_secret_value())] = self.admin

    def find(self, token: str) -> User | None:
        return self._by_hash.get(_hash(token))

    def listing(self) -> list[User]:
        users = (user for user in self._by_hash.values() if not user.is_admin)
        return sorted(users, key=lambda user: user.name)

    async def put(self, name: str, limits: UserLimits, *, only_new: bool) -> str | None:
        """Gives a new user's token. One who exists keeps theirs, and gets the new limits."""
        _check_name(name)
        if not self._has_token:
            raise RequestError(
                "a server without a token takes every caller for the administrator; start it with "
                "JOULEWIRE_TOKEN, and then add users"
            )
        async with self._writing:
            document = limits.model_dump_json()
            if user := self._named(name):
                if only_new:
                    raise RequestError(
                        f"the user {name} exists already; for a new token, remove and add them"
                    )
                update = "UPDATE users SET limits = ? WHERE name = ?"
                await self.database.execute(update, document, name)
                user.limits = limits
                return None
            if twin := next((u for u in self.listing() if u.name.lower() == name.lower()), None):
                raise RequestError(f"there is a user {twin.name}; use that name, or a distinct one")
            token = f"jw_{secrets.token_hex(24)}"
            insert = "INSERT OR REPLACE INTO users VALUES (?, ?, ?)"
            await self.database.execute(insert, name, _hash(token), document)
            self._by_hash[_hash(token)] = User(name, limits)
            return token

    async def remove(self, name: str) -> User:
        _check_name(name)
        async with self._writing:
            if (user := self._named(name)) is None:
                raise NotFoundError(f"there is no user {name}; `joulewire users list` names them")
            await self.database.execute("DELETE FROM users WHERE name = ?", name)
            self._by_hash = {key: kept for key, kept in self._by_hash.items() if kept is not user}
            user.removed = True
            return user

    def _named(self, name: str) -> User | None:
        return next((user for user in self._by_hash.values() if user.name == name), None)


def _check_name(name: str) -> None:
    if check_name(name, "user").lower() == ADMIN:
        raise RequestError(
            f"{ADMIN} is whoever has the server's JOULEWIRE_TOKEN, and cannot be added, limited or "
            "removed; choose another name"
        )


def _hash(token: str) -> bytes:
    """A user's token is 192 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(token.encode()).digest()
