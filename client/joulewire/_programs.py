"""Reads a program from a file."""

import os
from pathlib import Path
from types import ModuleType

import numpy as np

from joulewire._files.reading import naming
from joulewire_protocol.codecs import BY_SUFFIX, DEFAULT_LIMITS, bundle
from joulewire_protocol.errors import UnsupportedError
from joulewire_tracer.program import OnnxProgram, Program, program_in


def load(path: str | os.PathLike[str]) -> Program:
    """What `Program.save` wrote, an `.onnx` model, or a hand-written graph in a `.json` file.

    A model takes one dict of named inputs, and gives a dict. Weight files beside it are read too.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    with naming(path, "load"):
        if suffix == ".onnx":
            return OnnxProgram(np.frombuffer(onnx_importer().read_model(path), np.uint8))
        decode = BY_SUFFIX[".json"].decode if suffix == ".json" else bundle.decode
        return program_in(decode(path.read_bytes(), DEFAULT_LIMITS))


def onnx_importer() -> ModuleType:
    try:
        from joulewire_tracer import onnx
    except ModuleNotFoundError:
        raise UnsupportedError("ONNX needs the `onnx` extra: install joulewire[onnx]") from None
    return onnx
