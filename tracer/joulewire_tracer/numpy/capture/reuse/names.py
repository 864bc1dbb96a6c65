"""What a function's code mentions: its globals, its cells, and the names of attributes."""

import dis
from dataclasses import dataclass
from types import CodeType
from typing import Any

from joulewire_tracer.numpy.capture.functions import nested_code
from joulewire_tracer.numpy.capture.reuse.allowed import FORBIDDEN_ATTRIBUTES

Chain = tuple[str, ...]  # the attributes that follow a variable at once, as in `np.linalg.norm`

_MAX_CACHED = 4096
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_FORBIDDEN = ("MATCH_CLASS", "LOAD_BUILD_CLASS")  # they use names that are not in the code's list
_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, bytes, slice, CodeType)


@dataclass(frozen=True, slots=True, eq=False)
class Names:
    """It stands for its code in a key, and keeps that alive."""

    code: CodeType
    is_allowed: bool
    globals: tuple[tuple[str, Chain], ...] = ()
    cells: tuple[tuple[int, Chain], ...] = ()  # by their places in the closure
    attributes: frozenset[str] = frozenset()


_NAMES: dict[int, Names] = {}  # not by equality, which ignores a code object's file


def names_in(code: CodeType) -> Names:
    names = _NAMES.get(id(code))
    if names is None:
        if len(_NAMES) >= _MAX_CACHED:
            _NAMES.clear()
        names = _NAMES[id(code)] = _read(code)
    return names


def _read(code: CodeType) -> Names:
    """The only instructions with a name that are allowed are those that load it."""
    loads: list[tuple[bool, str, list[str]]] = []  # whether it is a global, its name, its chain
    attributes: set[str] = set()
    for part in nested_code(code):
        if not _is_constant(part.co_consts):
            return Names(code, False)
        chain: list[str] = []
        for each in dis.get_instructions(part):
            is_free = each.opname.endswith("DEREF") and each.argval in code.co_freevars
            if each.opname in _ATTRIBUTE_LOADS:
                attributes.add(each.argval)
                chain.append(each.argval)
            elif each.opname == "LOAD_GLOBAL" or (is_free and each.opname == "LOAD_DEREF"):
                loads.append((not is_free, each.argval, chain := []))
            elif is_free or each.opcode in dis.hasname or each.opname in _FORBIDDEN:
                return Names(code, False)
            elif each.opname != "EXTENDED_ARG":
                chain = []
    if any(name.startswith("__") or name in FORBIDDEN_ATTRIBUTES for name in attributes):
        return Names(code, False)
    loaded = {name for is_global, name, _ in loads if not is_global}
    loads += [(False, name, []) for name in code.co_freevars if name not in loaded]
    found = dict.fromkeys((is_global, name, tuple(chain)) for is_global, name, chain in loads)
    return Names(
        code,
        True,
        tuple((name, chain) for is_global, name, chain in found if is_global),
        tuple((code.co_freevars.index(n), chain) for is_global, n, chain in found if not is_global),
        frozenset(attributes),
    )


def _is_constant(thing: Any) -> bool:
    """Code that was made by hand, or that has hooks already, may hold any object."""
    if type(thing) in (tuple, frozenset):
        return all(map(_is_constant, thing))
    return type(thing) in _CONSTANTS
