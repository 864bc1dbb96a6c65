"""Sends small calls of one form in one request, once the server has said that they are quick."""

from collections.abc import Hashable, Sequence

import numpy as np

from joulewire._http.messages import Reply, Request
from joulewire_protocol.buffers import POOLED_BYTES, aligned_bytes
from joulewire_protocol.codecs import BY_NAME
from joulewire_protocol.options import CALLS_HEADER

_MEDIA_TYPE = BY_NAME["bundle"].media_type
_KEY = CALLS_HEADER.lower()


def form_of(request: Request) -> Hashable:
    """Equal for runs that differ only in their tensors' values; None for one that goes alone."""
    _, path, headers, chunks, timeout_seconds, _ = request
    if not path.startswith("/v1/execute?") or "&keep=" in path or headers[0][1] != _MEDIA_TYPE:
        return None
    size = sum(map(len, chunks))
    return (path, headers, chunks[0], size, timeout_seconds) if size < POOLED_BYTES else None


def joined(requests: Sequence[Request]) -> Request:
    first = requests[0]
    return first._replace(
        headers=(*first.headers, (CALLS_HEADER, str(len(requests)))),
        chunks=[chunk for request in requests for chunk in request.chunks],
    )


def most_calls(reply: Reply) -> int:
    """From the reply to a request that was joined from one. An older server says nothing."""
    return int(reply.headers.get(_KEY, 1))


def split(reply: Reply) -> list[Reply]:
    """Each has memory of its own, so that a result which is kept does not keep the others."""
    replies, end, headers = [], 0, {"content-type": _MEDIA_TYPE}
    for ending in reply.headers[_KEY].split(","):
        status, size = map(int, ending.split(":"))
        np.copyto(body := aligned_bytes(size), reply.body[end : (end := end + size)])
        replies.append(Reply(status, headers, body))
    return replies
