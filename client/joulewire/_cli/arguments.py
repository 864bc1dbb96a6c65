"""Turns the words PROGRAM and INPUT... into something to run, and its arguments."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from joulewire._files import read
from joulewire._programs import load
from joulewire._targets import Runnable, Target
from joulewire_protocol.codecs.numbers import Untyped
from joulewire_protocol.errors import InputError, RequestError
from joulewire_protocol.graph import Input
from joulewire_protocol.options import NAME_PATTERN
from joulewire_protocol.tensors import DTYPES
from joulewire_tracer.structure import Fixed, Leaf, build

_PROGRAM_SUFFIXES = (".jwb", ".json", ".onnx")

Value = tuple[str | None, Any]  # an array or a number, with the name that its file gave it


def find_program(word: str) -> Runnable:
    file, _, function = word.rpartition(":")
    if file.endswith(".py"):
        return _function(Path(file), function)
    if word.endswith(".py"):
        raise RequestError(f"say which function of {word} to run, as in {word}:FUNCTION")
    is_name = re.fullmatch(f"{NAME_PATTERN}|sha256:.*", word) and not Path(word).is_file()
    return word if is_name and not word.endswith(_PROGRAM_SUFFIXES) else load(word)


def _function(path: Path, name: str) -> Callable[..., Any]:
    # Under its own name, it could take the place of a library that it imports.
    spec = importlib.util.spec_from_file_location(f"_{path.stem}_program", path)
    if not (spec and spec.loader and path.is_file()):
        raise RequestError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` does
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [n for n, f in vars(module).items() if getattr(f, "__module__", "") == spec.name]
        raise RequestError(f"{path} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return function


def read_values(words: Sequence[str]) -> list[Value]:
    """Each number, and each tensor of each file. Only the tensors of a set keep their names."""
    values: list[Value] = []
    for word in words:
        try:
            values.append((None, int(word) if re.fullmatch(r"[-+]?\d+", word) else float(word)))
        except ValueError:
            if word.startswith("-"):
                raise RequestError(f"there is no option {word}; see --help") from None
            tensors = read(word)
            values += [(name if len(tensors) > 1 else None, t) for name, t in tensors.items()]
    return values


def for_function(function: Callable[..., Any], values: Sequence[Value]) -> tuple[Any, ...]:
    """Numbers stay constants of the trace."""
    try:
        parameters = inspect.signature(function)
    except ValueError:  # a ufunc has none
        return tuple(value for _, value in values)
    try:
        parameters.bind(*values)
    except TypeError as error:
        raise InputError(
            f"the function takes {parameters}, but got {len(values)} inputs: {error}"
        ) from None
    return tuple(_by_name(values, list(parameters.parameters)[: len(values)]))


def for_program(target: Target, values: Sequence[Value]) -> tuple[Any, ...]:
    """The arguments of a frozen program, whose constants may be given again or left out."""
    inputs, signature = target.inputs, target.signature
    if target.model:
        return (dict(zip((each.name for each in inputs), _typed(values, inputs), strict=True)),)
    trees = signature.arguments if signature else ()
    if len(values) == len(trees) > len(inputs) and all(isinstance(t, Leaf | Fixed) for t in trees):
        pairs = list(zip(trees, values, strict=True))
        arrays = iter(_typed([value for tree, value in pairs if isinstance(tree, Leaf)], inputs))
        return tuple(
            next(arrays) if isinstance(tree, Leaf) else given for tree, (_, given) in pairs
        )
    if signature is None:
        return tuple(_typed(values, inputs or [Input()] * len(values)))
    arrays = iter(_typed(values, inputs))
    return tuple(build(tree, lambda _: next(arrays)) for tree in trees)


def _typed(values: Sequence[Value], inputs: Sequence[Input]) -> list[Any]:
    if len(values) != len(inputs):
        raise InputError(
            f"the program takes {len(inputs)} inputs ({', '.join(map(str, inputs))}), "
            f"but got {len(values)}"
        )
    ordered = _by_name(values, [each.name for each in inputs])
    return [
        value
        if isinstance(value, np.ndarray)
        else Untyped(value, f"input {index}").to_array(DTYPES[each.dtype] if each.dtype else None)
        for index, (value, each) in enumerate(zip(ordered, inputs, strict=True))
    ]


def _by_name(values: Sequence[Value], names: Sequence[str | None]) -> list[Any]:
    """A tensor named like a parameter goes there, and the others fill the rest in order."""
    placed: dict[int, Any] = {}
    rest = []
    for name, value in values:
        if name is not None and name in names and names.index(name) not in placed:
            placed[names.index(name)] = value
        else:
            rest.append(value)
    others = iter(rest)
    return [placed[index] if index in placed else next(others) for index in range(len(values))]
