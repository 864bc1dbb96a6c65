"""Chooses where the workers come from."""

from contextlib import AbstractAsyncContextManager

from joulewire_service.memory import Memory
from joulewire_service.scheduler import Scheduler
from joulewire_service.settings import Settings
from joulewire_service.workers.machine import local_workers


def provide_workers(
    settings: Settings, memory: Memory, scheduler: Scheduler
) -> AbstractAsyncContextManager[None]:
    """While it is entered, workers are added to the scheduler and removed as they come and go."""
    return local_workers(settings, memory, scheduler)
