"""How long recent runs took, from which the scheduler tells whether a job can meet its deadline."""

import time
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from joulewire_protocol.buffers import POOLED_BYTES

_SAMPLES = 8  # kept for each kind of job
_KINDS = 4096
# A sample counts for this long, or for ten times its own length. So a kind of job that is being
# refused on the word of one unlucky run gets another try.
_MEMORY_SECONDS = 60.0
# A job is refused with less than this part of its shortest run left: by one sample, and by several.
_HOPELESS_PARTS = 0.5, 0.8
_MARGIN = 1.25


class Workload(NamedTuple):
    kind: Hashable  # equal for jobs with the same program and options, and inputs alike
    types_known: bool  # whether "alike" means of the same types, or only of the same size
    body: memoryview

    def values(self) -> int | None:
        """Equal for identical bodies; None for one that is too large to be worth comparing."""
        return hash(bytes(self.body)) if len(self.body) < POOLED_BYTES else None


class _Sample(NamedTuple):
    expires: float
    run_seconds: float  # the computation alone
    whole_seconds: float  # all that it held its worker for, bar what is only done once
    general: bool  # whether it speaks for every job of its kind, or only for the same values
    values: int | None
    provisional: bool = False  # whether a compile may yet make such jobs faster


class Estimate(NamedTuple):
    least_seconds: float  # with less time than this the job cannot finish; 0 if that is unknown
    safe_seconds: float  # with this much it very probably will


class RunTimes:
    def __init__(self) -> None:
        self._samples: dict[Hashable, deque[_Sample]] = {}
        self._longest = _Sample(0.0, 0.0, 0.0, general=False, values=None)

    def add(
        self,
        workload: Workload,
        run_seconds: float,
        whole_seconds: float,
        *,
        general: bool,
        provisional: bool = False,
    ) -> None:
        """`general` says that the run's length did not depend on its inputs' values."""
        now, general = time.monotonic(), general and workload.types_known
        expires = now + max(_MEMORY_SECONDS, 10 * whole_seconds)
        values = None if general else workload.values()
        sample = _Sample(expires, run_seconds, whole_seconds, general, values, provisional)
        if (samples := self._samples.get(workload.kind)) is None:
            if len(self._samples) >= _KINDS:
                del self._samples[next(iter(self._samples))]
            samples = self._samples[workload.kind] = deque(maxlen=_SAMPLES)
        samples.append(sample)
        if whole_seconds >= self._longest.whole_seconds or now > self._longest.expires:
            self._longest = sample

    def fixed_seconds(self, kind: Hashable) -> float | None:
        """The last run's length, if that does not depend on its inputs' values."""
        samples = self._samples.get(kind)
        return samples[-1].run_seconds if samples and samples[-1].general else None

    def ample_seconds(self, now: float) -> float:
        """Enough for any recent job, so that one with this much time needs no `estimate`."""
        return _MARGIN * self._longest.whole_seconds if now <= self._longest.expires else 0.0

    def estimate(self, workload: Workload, now: float) -> Estimate | None:
        samples = [each for each in self._samples.get(workload.kind, ()) if each.expires >= now]
        if not samples:
            return None
        values = None if all(each.general for each in samples) else workload.values()
        binding = [
            0.0 if each.provisional else each.run_seconds
            for each in samples
            if each.general or (values is not None and each.values == values)
        ]
        least_seconds = min(binding) * _HOPELESS_PARTS[len(binding) > 1] if binding else 0.0
        return Estimate(least_seconds, _MARGIN * max(each.whole_seconds for each in samples))
