"""A private server, for as long as a `with` block lasts.

It imports nothing slow until the server is starting.
"""

import importlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, Literal, NoReturn

import joulewire

SERVER_COMMAND = [sys.executable, "-P", "-m", "joulewire_service"]
# These would make it someone else's server. Limits and meter settings are inherited.
_NOT_INHERITED = ("SSL_CERTFILE", "SSL_KEYFILE", "RAY", "MODELS")
_EXIT_SECONDS = 10


class _LocalServer(AbstractContextManager["joulewire.Client"]):
    def __init__(self, serving: AbstractContextManager["joulewire.Client"]) -> None:
        self._serving = serving

    def __enter__(self) -> "joulewire.Client":
        return self._serving.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._serving.__exit__(*exception)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"jw.local() has no {name!r}: it gives a client only in a `with` block, so write "
            "`with jw.local() as client:`"
        )


def local(
    *, device: Literal["auto", "cpu", "gpu", "tpu"] = "auto", workers: int | None = None
) -> AbstractContextManager["joulewire.Client"]:
    """Start a server on loopback with a token and a data directory of its own; yield its client.

    The server stops when the block ends, or when this process does, however it dies. A forked
    child may use the client, and leaving the block there stops nothing.
    """
    return _LocalServer(_serving(device, workers))


@contextmanager
def _serving(device: str, workers: int | None) -> Iterator["joulewire.Client"]:
    token, owner = secrets.token_urlsafe(), os.getpid()
    ignored = {f"JOULEWIRE_{name}" for name in _NOT_INHERITED}
    environment = {key: value for key, value in os.environ.items() if key.upper() not in ignored}
    flags = [
        "--private",
        "--host=127.0.0.1",
        "--port=0",
        "--log-level=warning",
        f"--device={device}",
    ]
    if workers is not None:
        flags.append(f"--workers={workers}")
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            SERVER_COMMAND + flags,
            stdin=subprocess.PIPE,  # the server's lifeline
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            env={"JOULEWIRE_TRUST_UPLOADS": "1"} | environment | {"JOULEWIRE_TOKEN": token},
            start_new_session=True,  # Ctrl-C in a notebook or a REPL must not end it
        ) as server,
    ):
        assert server.stdin and server.stdout  # noqa: PT018
        url = ""
        try:
            # While the server starts:
            class LocalClient(joulewire.Client):
                _use_proxy = False

            importlib.import_module("joulewire._http.transport")
            url = server.stdout.readline().decode().strip()
            if url:
                with LocalClient(url, token=token) as client:
                    yield client
        finally:
            if os.getpid() == owner:
                said = _stop(server, log)
                if url:
                    sys.stderr.write(said)
        if not url:
            raise joulewire.ConnectError(
                f"the private server did not start: {said.strip().removeprefix('error: ')}"
            )


def _stop(server: "subprocess.Popen[bytes]", log: IO[bytes]) -> str:
    """End the server, and give what it has logged."""
    try:
        server.communicate(b"\n", _EXIT_SECONDS)  # a forked child may hold the pipe open
    except subprocess.TimeoutExpired:
        server.kill()
    log.seek(0)
    return log.read().decode(errors="replace")
