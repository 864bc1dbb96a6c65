"""Lets a client resend a request that stores something, or take it back without its reply."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from cachetools import TTLCache

from joulewire_protocol.errors import RequestError
from joulewire_service.server.requests import RunResponse
from joulewire_service.server.stores.tensors import TensorStore
from joulewire_service.server.stores.users import User

_REMEMBERED = 4096
_REMEMBERED_SECONDS = 600
_MAX_KEY_LENGTH = 255
_Key = tuple[User, str]


class _Answered(NamedTuple):
    fingerprint: Hashable
    response: RunResponse  # without the data of any outputs that were sent back
    complete: bool  # False if there were such outputs


class IdempotencyCache:
    def __init__(self, tensors: TensorStore) -> None:
        self._tensors = tensors
        self._answered: TTLCache[_Key, _Answered] = TTLCache(_REMEMBERED, _REMEMBERED_SECONDS)
        self._revoked: TTLCache[_Key, None] = TTLCache(_REMEMBERED, _REMEMBERED_SECONDS)
        self._in_progress: dict[_Key, asyncio.Event] = {}

    async def once(
        self,
        user: User,
        text: str,
        fingerprint: Hashable,
        attempt: Callable[[], Awaitable[RunResponse]],
    ) -> RunResponse:
        """The response that this key of the user's had before, if any. A failure is not remembered.

        If some outputs were sent back, the request runs again, and its tensors replace the first's.
        """
        key = _key_of(user, text)
        while other := self._in_progress.get(key):
            await other.wait()
        self._refuse_if_revoked(key)
        if earlier := self._answered.get(key):
            if earlier.fingerprint != fingerprint:
                raise RequestError(
                    "this Idempotency-Key was sent with another request; use a new one for each"
                )
            if earlier.complete:
                return earlier.response
            self._delete_tensors_of(key)
        ended = self._in_progress[key] = asyncio.Event()
        try:
            response = await attempt()
        finally:
            del self._in_progress[key]
            ended.set()
        remembered = response._replace(returned=None, buffers=())
        self._answered[key] = _Answered(fingerprint, remembered, complete=not response.returned)
        self._refuse_if_revoked(key)
        return response

    def revoke(self, user: User, text: str) -> None:
        """Delete what the key's request has stored, or will store if it is still on its way."""
        key = _key_of(user, text)
        self._revoked[key] = None
        self._delete_tensors_of(key)

    def _refuse_if_revoked(self, key: _Key) -> None:
        if key in self._revoked:
            self._delete_tensors_of(key)
            raise RequestError(
                "this Idempotency-Key was revoked by a DELETE, so nothing is stored; use a new one"
            )

    def _delete_tensors_of(self, key: _Key) -> None:
        if answered := self._answered.pop(key, None):
            self._tensors.release(key[0], [each.id for each in answered.response.kept])


def _key_of(user: User, text: str) -> _Key:
    if len(text) > _MAX_KEY_LENGTH:
        raise RequestError(f"Idempotency-Key is over {_MAX_KEY_LENGTH} characters; use a UUID")
    return user, text
