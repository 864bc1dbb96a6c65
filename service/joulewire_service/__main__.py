"""`python -m joulewire_service`, which `joulewire serve` and `jw.local()` start."""

import asyncio
import contextlib
import gc
import importlib.util
import sys
import tempfile

from joulewire_protocol.errors import JoulewireError, UnsupportedError

_SERVER_EXTRA = (
    *("fastapi", "uvicorn", "uvloop", "httptools", "pydantic_settings", "prometheus_client"),
    *("jax", "scipy", "cachetools", "msgspec", "threadpoolctl"),
)


def main() -> None:
    if missing := [name for name in _SERVER_EXTRA if not importlib.util.find_spec(name)]:
        raise UnsupportedError(
            f"a server needs the `server` extra, as {missing[0]} is not installed: install "
            "joulewire[server], or give the URL of a server that runs elsewhere"
        )
    gc.disable()  # until the imports are done: collecting would add a sixth to their time
    from joulewire_service import settings

    flags = settings.parse_flags(sys.argv[1:])
    private = flags.pop("private", False)
    with contextlib.ExitStack() as stack:
        if private:
            flags["data_dir"] = stack.enter_context(tempfile.TemporaryDirectory("-joulewire"))
        chosen = settings.load(settings.PrivateSettings if private else settings.Settings, **flags)
        from joulewire_service.server.main import serve  # slow, so --help and bad flags come first

        serve(chosen, private=private)


if __name__ == "__main__":
    try:
        main()
    except JoulewireError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (KeyboardInterrupt, asyncio.CancelledError):
        pass
