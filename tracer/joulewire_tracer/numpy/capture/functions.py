"""Makes the copy of a user's function that a trace runs."""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from joulewire_tracer.core.sources import user_file
from joulewire_tracer.numpy.capture.journal import Item, cell_place, class_member
from joulewire_tracer.numpy.capture.session import Session

# These pass calls on to the user's code, or copy the user's objects, so they are copied too.
_RELAYING_MODULES = frozenset({"contextlib", "copy", "dataclasses", "functools"})
_MAX_CACHED = 4096
_STORES = {
    dis.opmap[f"{verb}_{kind}"] for verb in ("STORE", "DELETE") for kind in ("GLOBAL", "DEREF")
}
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Hook:
    """Among a code object's constants, it shows that the code has its hooks already."""

    __slots__ = ()


class _Copy(NamedTuple):
    original: CodeType  # kept, so that its id is not reused
    code: CodeType
    stored_globals: frozenset[str]
    stored_cells: tuple[int, ...]
    lacks_source: bool


_COPIES: dict[int, _Copy] = {}  # not by equality, which ignores a code object's file


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_code(constant)


def is_users(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    namespace = function.__globals__
    return (
        user_file(function.__code__.co_filename, namespace) is not None
        or namespace.get("__name__") in _RELAYING_MODULES
    )


def is_users_module(module: Any) -> bool:
    namespace = getattr(module, "__dict__", {})
    name = namespace.get("__name__")
    if name in sys.builtin_module_names and name != "__main__":
        return False
    return user_file(namespace.get("__file__") or "<none>", namespace) is not None


def users_method(thing: Any, name: str) -> FunctionType | None:
    """The special method that Python would look up on `thing`, if the user wrote it."""
    method = class_member(type(thing), name)
    return method if is_users(method) else None


def _with_hooks(code: CodeType, namespace: dict[str, Any]) -> tuple[CodeType, bool]:
    """Also says whether it has loops that cannot be captured for want of their source."""
    from joulewire_tracer.numpy.capture.bytecode import instrument

    names = {dis.opname[each] for part in nested_code(code) for each in set(part.co_code[::2])}
    has_flow = any("JUMP" in name or name in ("FOR_ITER", "UNARY_NOT") for name in names)
    is_plain = not code.co_flags & _SUSPENDING and not code.co_name.startswith("<")
    if not (has_flow and is_plain and user_file(code.co_filename, namespace)):
        return instrument(code), False
    from joulewire_tracer.numpy.capture.flow import rewriting, source  # slow to import

    definition = source.definition_of(code, namespace)
    if definition is None:
        return instrument(code), any("BACKWARD" in name for name in names)
    return rewriting.rewritten(code, definition) or instrument(code), False


def _copy_of(code: CodeType, namespace: dict[str, Any]) -> _Copy:
    stored: dict[str, set[str]] = {"GLOBAL": set(), "DEREF": set()}
    for each in nested_code(code):
        for instruction in (
            dis.get_instructions(each) if _STORES.intersection(each.co_code[::2]) else ()
        ):
            if instruction.opcode in _STORES:
                stored[instruction.opname.partition("_")[2]].add(instruction.argval)
    hooked = any(isinstance(c, Hook) for each in nested_code(code) for c in each.co_consts)
    cells = tuple(i for i, name in enumerate(code.co_freevars) if name in stored["DEREF"])
    made, lacks_source = (code, False) if hooked else _with_hooks(code, namespace)
    return _Copy(code, made, frozenset(stored["GLOBAL"]), cells, lacks_source)


def hooked(function: FunctionType, session: Session) -> FunctionType:
    """The function with hooks. It shares the original's globals and cells."""
    code, namespace, closure = function.__code__, function.__globals__, function.__closure__
    copy = _COPIES.get(id(code))
    if copy is None:
        if len(_COPIES) >= _MAX_CACHED:
            _COPIES.clear()
        copy = _COPIES[id(code)] = _copy_of(code, namespace)
    session.entered[id(code)] = code, namespace
    for name in copy.stored_globals:
        session.journal.note(Item(namespace, name))
    for index in copy.stored_cells:
        session.journal.note(cell_place((closure or ())[index]))
    if copy.code is code:
        return function
    if copy.lacks_source:
        place = f"{user_file(code.co_filename, namespace)}:{code.co_firstlineno}"
        session.note(
            f"{code.co_name} is not captured, since its source is missing or has changed",
            place,
        )
    if closure and copy.code.co_freevars != code.co_freevars:
        closure = tuple([closure[code.co_freevars.index(name)] for name in copy.code.co_freevars])
    made = FunctionType(copy.code, namespace, function.__name__, function.__defaults__, closure)
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made
