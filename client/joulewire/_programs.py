"""Reads a program from a file."""

import os
from pathlib import Path

from joulewire_protocol.codecs import BY_SUFFIX, DEFAULT_LIMITS, bundle
from joulewire_protocol.errors import JoulewireError, StorageError
from joulewire_tracer import Program


def load(path: str | os.PathLike[str]) -> Program:
    """The program that `Program.save` wrote, or a hand-written graph in a `.json` file."""
    path = Path(path)
    decode = BY_SUFFIX[".json"].decode if path.suffix.lower() == ".json" else bundle.decode
    try:
        return Program.from_message(decode(path.read_bytes(), DEFAULT_LIMITS))
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except JoulewireError as error:
        raise type(error)(f"{path}: {error}") from None
