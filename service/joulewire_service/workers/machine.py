"""Keeps this machine's worker processes alive, and owns the ledger that they share."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from joulewire_protocol.errors import JoulewireError
from joulewire_service import metrics, system
from joulewire_service.energy import Ledger, open_ledger
from joulewire_service.engine.config import Config, worker_environment
from joulewire_service.memory import Memory
from joulewire_service.scheduler import Scheduler
from joulewire_service.settings import GIB, Settings
from joulewire_service.workers.local import LocalWorker

log = logging.getLogger(__name__)
_LONGEST_PAUSE_SECONDS = 30


def default_cpu_workers() -> int:
    """Two at least, where memory allows, so that one long job does not hold up short ones."""
    return max(min(max(system.cpu_count() // 4, 2), 8, system.memory_bytes() // (GIB // 2)), 1)


@asynccontextmanager
async def local_workers(
    settings: Settings, memory: Memory, scheduler: Scheduler
) -> AsyncIterator[None]:
    """Enters once one worker is ready, or raises why none can start; the others follow."""
    config = Config.of(settings)
    first = await _start(config, memory)
    ledger = open_ledger(
        [first.device],
        powercap_dir=settings.powercap_dir,
        cpu_watts=settings.cpu_watts,
        accelerator_watts=settings.accelerator_watts,
    )
    for meter in ledger.describe():
        state = "live" if meter["live"] else "not live"
        log.info("meter %s is %s: %s", meter["source"], state, meter["detail"])
    count = settings.workers or (default_cpu_workers() if first.device.kind == "cpu" else 1)
    keepers = [
        asyncio.create_task(_keep(worker, config, memory, ledger, scheduler))
        for worker in (first, *[None] * (count - 1))
    ]
    await asyncio.sleep(0)  # lets the first keeper hand its worker to the scheduler
    try:
        yield
    finally:
        for keeper in keepers:
            keeper.cancel()
        await asyncio.wait(keepers)
        ledger.close()


async def _start(config: Config, memory: Memory) -> LocalWorker:
    worker = LocalWorker(config, memory, worker_environment(os.environ))
    try:
        return await worker.ready()
    except BaseException:
        worker.kill()
        raise


async def _keep(
    worker: LocalWorker | None, config: Config, memory: Memory, ledger: Ledger, scheduler: Scheduler
) -> None:
    pause_seconds = 0.1
    while True:
        try:
            worker = worker or await _start(config, memory)
        except (JoulewireError, OSError) as error:
            log.warning("a worker failed to start, and will be tried again: %s", error)
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
            continue
        worker.ledger = ledger
        scheduler.add(worker)
        try:
            await worker.gone.wait()
        finally:
            scheduler.remove(worker)
            worker.kill()
            await worker.gone.wait()
        log.warning("worker %d is gone; starting another", worker.pid)
        metrics.WORKER_RESTARTS.inc()
        worker, pause_seconds = None, 0.1
