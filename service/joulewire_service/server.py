"""Starts the workers, serves until a signal comes, and drains."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Iterator

import uvicorn
import uvloop

from joulewire_protocol.errors import RequestError
from joulewire_service import logs, system
from joulewire_service.api.connection import connection_class
from joulewire_service.jobs import Service
from joulewire_service.settings import Settings

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's, this does not raise the signal again, which would skip our clean-up."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield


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
    # FastAPI is imported while the first worker imports JAX.
    configuring = asyncio.create_task(asyncio.to_thread(_configure, service))
    async with service.running():
        config = await configuring
        if settings.models:
            from joulewire_service.inference.serving import serve_models  # it imports onnx

            await serve_models(service, settings.models)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        url = f"{'https' if config.ssl else 'http'}://{address}:{port}"
        log.info("serving on %s, with API docs at %s/docs", url, url)
        if private:
            print(url, flush=True)
        gc.freeze()
        await _Server(config).serve([listener])


def _configure(service: Service) -> uvicorn.Config:
    from joulewire_service.api.app import create_app

    settings = service.settings
    config = uvicorn.Config(
        create_app(service),
        http=connection_class(settings.max_header_bytes, settings.stall_seconds),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise RequestError(
            f"--ssl-certfile and --ssl-keyfile must be a PEM pair: {error}"
        ) from None
    return config


def _cancel_on_end_of_input(task: asyncio.Task[None]) -> None:
    os.read(sys.stdin.fileno(), 1)
    with contextlib.suppress(RuntimeError):  # it has ended already
        task.get_loop().call_soon_threadsafe(task.cancel)
