"""Shares the workers' time among the users who are waiting, by start-time fair queueing.

Each user has a count of the workers' seconds that they have had while anyone waited, and the
lowest count goes next. A newcomer starts just below the lowest, so time unused is not saved up.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from joulewire_service.server.queue_entries import Entry
from joulewire_service.server.stores.users import User

_HEAD_START_SECONDS = 1e-6


class FairShare:
    def __init__(self) -> None:
        self._seconds: defaultdict[User, float] = defaultdict(float)
        self._floor_seconds = self._counted_until = 0.0
        self._passed: set[User] = (
            set()
        )  # those whose small job went out of turn, since the last turn

    def reset(self, now: float) -> None:
        """Nobody is waiting, so nobody is owed anything."""
        self._seconds.clear()
        self._passed.clear()
        self._floor_seconds, self._counted_until = 0.0, now

    def count(self, now: float, running: Iterable[tuple[User, float]]) -> None:
        """`running` gives the number of workers that each user has held since the last count."""
        for user, workers in running:
            self._seconds[user] += workers * (now - self._counted_until)
        self._counted_until = now

    def arrive(self, user: User) -> None:
        self._seconds[user] = max(self._seconds[user], self._floor_seconds - _HEAD_START_SECONDS)

    def order(self, queue: Sequence[Entry], is_small: Callable[[Entry], bool]) -> list[Entry]:
        """A user's only waiting job may go out of turn if it is small, once between two turns."""
        waiting = Counter(entry.user for entry in queue)
        if len(waiting) == 1:
            return list(queue)

        def place(entry: Entry) -> tuple[bool, bool, float]:
            user = entry.user
            passes = waiting[user] == 1 and user not in self._passed and is_small(entry)
            return not entry.only_on, not passes, self._seconds[user]

        return sorted(queue, key=place)

    def start(self, chosen: Entry, queue: Sequence[Entry]) -> None:
        """`queue` still holds the chosen job."""
        lowest = min(self._seconds[user] for user in {entry.user for entry in queue})
        self._floor_seconds = max(self._floor_seconds, lowest)
        if self._seconds[chosen.user] > lowest:
            self._passed.add(chosen.user)
        else:
            self._passed.clear()
