"""Keeps a Ray driver running, and the registry told of the cluster's workers."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib.metadata import version

from pydantic_core import to_json

from joulewire_protocol.errors import RequestError, UnsupportedError
from joulewire_service.messages.frames import FrameDecoder
from joulewire_service.pool.interface import OnMetered, WorkerRegistry
from joulewire_service.pool.ray import messages
from joulewire_service.pool.ray.driver_socket import Link
from joulewire_service.pool.ray.worker import Connection, RayWorker
from joulewire_service.pool.shared_memory import Buffer, SharedMemory
from joulewire_service.pool.supervisor import log_meters
from joulewire_service.settings import Settings

log = logging.getLogger(__name__)
_JOIN_SECONDS = 60
_SILENCE_SECONDS = 15
_PAUSE_SECONDS = 2
_SERVERS_OWN = {"listen_host", "listen_port", "token", "ssl_certfile", "ssl_keyfile", "models"}
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "PYTHONUNBUFFERED": "1",
}
_NO_RAY = "the server has no connection to Ray; try again, or see its log"
_NO_NODE = "the Ray cluster has no worker node; add one with `ray start --address`"
_NO_WORKER = "no node of the Ray cluster has a worker yet; try again, or see the server's log"


@contextlib.asynccontextmanager
async def ray_workers(
    settings: Settings, memory: SharedMemory, registry: WorkerRegistry, on_metered: OnMetered
) -> AsyncIterator[None]:
    """Until the cluster has a worker, the registry has an outage."""
    if not importlib.util.find_spec("ray"):
        raise UnsupportedError(
            "--ray needs the `ray` extra: install joulewire[ray], here and on every node"
        )
    assert settings.ray is not None
    if "://" in settings.ray or settings.ray == "local":
        raise RequestError(
            f"--ray is {settings.ray!r}; give the head's HOST:PORT, as for `ray start --address`"
        )
    chosen = settings.model_dump(mode="json", exclude=_SERVERS_OWN, exclude_unset=True)
    document = to_json({"version": version("joulewire"), "settings": chosen}).decode()
    registry.set_outage(_NO_RAY)
    log.info("joining Ray at %s", settings.ray)
    cluster = partial(_Cluster, memory=memory, registry=registry, on_metered=on_metered)
    keeper = asyncio.create_task(_stay_connected([settings.ray, document], cluster))
    try:
        if settings.models:
            log.info("waiting for a worker on Ray, to check the models")
            while not registry.workers:
                await asyncio.sleep(0.1)
        yield
    finally:
        keeper.cancel()
        await asyncio.wait([keeper])


async def _stay_connected(
    arguments: list[str], cluster: Callable[[Link[messages.FromDriver]], "_Cluster"]
) -> None:
    while True:
        try:
            async with _driver(arguments) as link:
                await cluster(link).follow()
        except OSError as error:
            silent = isinstance(error, TimeoutError)
            cause = "its head does not answer" if silent else error.strerror or "its driver ended"
            log.warning("no connection to Ray at %s: %s; trying again", arguments[0], cause)
        except Exception:
            log.exception("the connection to Ray failed; trying again")
        await asyncio.sleep(_PAUSE_SECONDS)


@contextlib.asynccontextmanager
async def _driver(arguments: list[str]) -> AsyncIterator[Link[messages.FromDriver]]:
    ours, theirs = socket.socketpair()
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("JOULEWIRE_")}
    async with contextlib.AsyncExitStack() as stack:
        link: Link[messages.FromDriver] = Link(ours, FrameDecoder(messages.FromDriver))
        stack.push_async_callback(link.close)
        with theirs:
            module = ["-P", "-m", "joulewire_service.pool.ray.driver"]
            process = subprocess.Popen(
                [sys.executable, *module, str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[theirs.fileno()],
                env=inherited | _VARIABLES,
                start_new_session=True,
            )
        ended = asyncio.create_task(asyncio.to_thread(_log_until_it_ends, process))
        try:
            yield link
        finally:
            process.kill()
            await ended


def _log_until_it_ends(process: subprocess.Popen[str]) -> None:
    """Ray forwards what the nodes print, so a worker's traceback reaches the server's log."""
    with process:
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            log.warning("ray: %s", line)


class _Cluster:
    """The nodes and workers that one driver has reported."""

    def __init__(
        self,
        link: Link[messages.FromDriver],
        memory: SharedMemory,
        registry: WorkerRegistry,
        on_metered: OnMetered,
    ) -> None:
        self._connection, self._memory, self._registry = Connection(link), memory, registry
        self._nodes: dict[str, dict[str, RayWorker]] = {}
        self._node_count, self._on_metered = 0, on_metered

    async def follow(self) -> None:
        loop = asyncio.get_running_loop()
        self._memory.on_gone.append(self._connection.release)
        try:
            async with asyncio.timeout(_JOIN_SECONDS) as silence:
                while True:
                    if self._on_message(*await self._connection.link.receive()):
                        silence.reschedule(loop.time() + _SILENCE_SECONDS)
        finally:
            self._memory.on_gone.remove(self._connection.release)
            self._registry.set_outage(_NO_RAY)
            self._connection.lose("the connection to Ray was lost")
            self._remove([each for workers in self._nodes.values() for each in workers.values()])

    def _on_message(self, message: messages.FromDriver, buffers: list[memoryview]) -> bool:
        """Gives whether the message was a heartbeat."""
        if isinstance(message, messages.Response):
            self._connection.on_response(message, list(map(Buffer, buffers)))
            return False
        if isinstance(message, messages.Heartbeat):
            self._node_count = message.node_count
        elif message.state is None:
            self._lose_node(message.node)
        else:
            self._update_node(message.node, message.state)
        # A node that is only replacing its workers is no outage: jobs wait for it.
        outage = None if self._nodes else _NO_WORKER if self._node_count else _NO_NODE
        if outage and outage != self._registry.outage:
            log.warning("refusing jobs: %s", outage.partition(";")[0])
        self._registry.set_outage(outage)
        return isinstance(message, messages.Heartbeat)

    def _lose_node(self, node: str) -> None:
        self._connection.lose(f"the worker's node, {node}, was lost", node)
        if workers := self._nodes.pop(node, None):
            self._remove(list(workers.values()))
            log.warning("node %s has left", node)

    def _update_node(self, node: str, state: messages.NodeState) -> None:
        if node not in self._nodes:
            log.info("node %s has joined", node)
            log_meters(node, state.meters)
        self._on_metered(node, state.metered)
        workers = self._nodes.setdefault(node, {})
        self._remove([workers.pop(key) for key in workers.keys() - state.workers.keys()])
        for key, worker_state in state.workers.items():
            if key not in workers:
                workers[key] = RayWorker(self._connection, node, key, worker_state)
                self._registry.add(workers[key])
            workers[key].node_meters, workers[key].progress = state.meters, worker_state.progress

    def _remove(self, workers: list[RayWorker]) -> None:
        for worker in workers:  # all of them first, since a removal hands out waiting jobs
            worker.alive = False
        for worker in workers:
            self._registry.remove(worker)
