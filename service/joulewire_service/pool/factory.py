"""Chooses where the workers come from."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from joulewire_service import system
from joulewire_service.energy import Ledger
from joulewire_service.messages.config import Config
from joulewire_service.pool.interface import OnMetered, WorkerRegistry
from joulewire_service.pool.local import LocalWorker
from joulewire_service.pool.ray.cluster import ray_workers
from joulewire_service.pool.shared_memory import SharedMemory
from joulewire_service.pool.supervisor import keep_workers, log_meters
from joulewire_service.settings import Settings


def open_pool(
    settings: Settings, memory: SharedMemory, registry: WorkerRegistry, on_metered: OnMetered
) -> AbstractAsyncContextManager[Ledger | None]:
    """While it is entered, workers are added to the registry and removed as they come and go.

    Gives this machine's ledger if the workers are here. A cluster's meters go to `on_metered`.
    """
    if settings.ray is None:
        return _local_workers(settings, memory, registry)
    return ray_workers(settings, memory, registry, on_metered)


@asynccontextmanager
async def _local_workers(
    settings: Settings, memory: SharedMemory, registry: WorkerRegistry
) -> AsyncIterator[Ledger]:
    spawn = partial(LocalWorker, Config.of(settings), memory)
    cores = system.cpu_count()
    async with keep_workers(settings, cores, spawn, registry.add, registry.remove) as ledger:
        log_meters(LocalWorker.node, ledger.describe())
        yield ledger
