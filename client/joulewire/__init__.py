"""Run a NumPy function on another machine; get back the result and the joules that it cost."""

# The SDK is imported when one of its names is first used, so that `local` can start its server
# first, and the two processes' imports overlap.

import importlib as _importlib
import typing as _typing

import ml_dtypes as _ml_dtypes  # noqa: F401  # from now on, "bfloat16" names a dtype

from joulewire._local import local as local


def _import_public_names() -> None:
    """All at once, which leaves a plain module for the tracer to look into."""
    public = _importlib.import_module("joulewire._public")
    globals().update({name: getattr(public, name) for name in (*public.__all__, "__all__")})
    for hook in "__getattr__", "__dir__":
        globals().pop(hook, None)


if _typing.TYPE_CHECKING:
    from joulewire._public import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            _import_public_names()
        if name not in globals():
            raise AttributeError(f"module 'joulewire' has no attribute {name!r}", name=name)
        return globals()[name]

    def __dir__():
        _import_public_names()
        return list(globals())
