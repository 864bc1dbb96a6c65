"""Whether there is room in the queue for one more of a user's jobs."""

from collections import Counter
from collections.abc import Sequence

from joulewire_protocol.errors import BusyError, QuotaError
from joulewire_service.server.queue_entries import Entry
from joulewire_service.server.stores.users import User


def check_room(user: User, queue: Sequence[Entry], max_queue_length: int) -> None:
    """A full queue still takes a job from a user who has less than an equal share of it.

    Calls that came in one request count as one job.
    """
    own_limit = user.limits.max_queued_jobs
    if own_limit is None and len(queue) < max_queue_length:
        return
    requests = {entry.context.of or entry.context for entry in queue}
    waiting, full = Counter(each.user for each in requests), len(requests) >= max_queue_length
    if own_limit is not None and waiting[user] >= own_limit:
        raise QuotaError(
            f"{user.name} has {waiting[user]} jobs waiting, and the limit is "
            f"max_queued_jobs={own_limit}; it lifts when one of them starts or is cancelled",
            retry_seconds=1,
        )
    if full and waiting[user] >= max_queue_length / len(waiting.keys() | {user}):
        raise BusyError(f"the queue is at its limit max_queue_length={max_queue_length}; try again")
