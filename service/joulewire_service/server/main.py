"""Starts the workers, serves until a signal comes, and drains."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
import threading
from typing import TYPE_CHECKING

import uvloop

from joulewire_protocol.errors import RequestError
from joulewire_service import logs, system
from joulewire_service.server.service import Service
from joulewire_service.settings import Settings

if TYPE_CHECKING:
    from joulewire_service.server.http.uvicorn_server import Server

log = logging.getLogger(__name__)


def serve(settings: Settings, *, private: bool) -> None:
    """A private server prints its URL, and stops without draining once its input closes."""
    logs.configure(settings.log_format, settings.log_level)
    system.allow_many_files()
    with _listen(settings) as listener:
        uvloop.run(_serve(settings, listener, private))


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.listen_host, settings.listen_port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise RequestError(
            f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port"
        ) from error


async def _serve(settings: Settings, listener: socket.socket, private: bool) -> None:
    if private:
        task = asyncio.current_task()
        threading.Thread(target=_cancel_on_end_of_input, args=[task], daemon=True).start()
    service = Service(settings)
    # FastAPI and uvicorn are imported while the first worker starts.
    making = asyncio.create_task(asyncio.to_thread(_make_server, service))
    async with service.running():
        server = await making
        gc.enable()
        if settings.models:
            from joulewire_service.server.model_loading import ModelLoader  # it imports onnx

            service.models = ModelLoader(service, settings.models)
            await service.models.load_all()
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        url = f"{'https' if server.config.ssl else 'http'}://{address}:{port}"
        log.info("serving on %s, with API docs at %s/docs", url, url)
        if private:
            print(url, flush=True)
        gc.freeze()
        await server.serve([listener])


def _make_server(service: Service) -> "Server":
    from joulewire_service.server.http.uvicorn_server import make_server

    return make_server(service)


def _cancel_on_end_of_input(task: asyncio.Task[None]) -> None:
    os.read(sys.stdin.fileno(), 1)
    with contextlib.suppress(RuntimeError):  # it has ended already
        task.get_loop().call_soon_threadsafe(task.cancel)
