"""What runs before each operator, subscript and attribute of a user's function.

Outside a trace, as when a closure outlives it, every hook gives back what it was given.
"""

import functools
import importlib
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from joulewire_tracer.numpy.array import Traced
from joulewire_tracer.numpy.capture import libraries, special_methods
from joulewire_tracer.numpy.capture.calls import callee
from joulewire_tracer.numpy.capture.functions import Hook, users_method
from joulewire_tracer.numpy.capture.journal import CONTAINERS, Item, holds_objects
from joulewire_tracer.numpy.capture.operands import (
    as_array,
    as_traced,
    placed,
    up_to_date,
    writable,
)
from joulewire_tracer.numpy.capture.session import Session, active
from joulewire_tracer.numpy.capture.special_methods import Instead
from joulewire_tracer.numpy.dynamic_shapes import DynamicShapeArray, materialised
from joulewire_tracer.numpy.fallback import fetched
from joulewire_tracer.numpy.foreign.labelled import Labelled, operate
from joulewire_tracer.numpy.foreign.labels import labels_of
from joulewire_tracer.numpy.foreign.operations import OPERATORS
from joulewire_tracer.numpy.lifting import is_traced, is_variable
from joulewire_tracer.numpy.outside import PLAIN_TYPES, owner_of
from joulewire_tracer.numpy.python import are_numbers, concatenated, is_same, number_at
from joulewire_tracer.program.signature import has_units

_NUMBERS = frozenset({bool, int, float, complex, np.float64, np.float32, np.int64, np.bool})
_INERT = _NUMBERS | {str, bytes, type(None), range, slice}
_BUILT_IN = _INERT | {tuple, list, dict, set, frozenset}
ARRAYS = frozenset({Traced, *PLAIN_TYPES})
_ARITHMETIC = ARRAYS | _INERT
_METADATA = frozenset({"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides"})
_LASTING = frozenset({type, BuiltinFunctionType, np.ufunc, type(np.concatenate)})
_SMALL_ARRAY_OPERATIONS = 10  # what NumPy's overhead for one operation is worth


class Operator(Hook):
    def __init__(self, name: str, in_place: bool) -> None:
        self.name, self.in_place = name, in_place

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        left, right = operands
        session = active()
        if session is not None:
            session.operation_count += 1
            if type(left) not in _INERT or type(right) not in _INERT:
                left, right = self.prepared(session, left, right)
        return right, left

    def prepared(self, session: Session, left: Any, right: Any) -> tuple[Any, Any]:
        if self.in_place and type(left) is not Traced and isinstance(left, CONTAINERS):
            session.journal.note_contents(left)
        if self.name == "mod" and type(left) in (str, bytes):
            session.makes_text = True
        if session.speculating:
            session.note_use((left, right))
            special = f"__i{self.name}__"
            is_known = issubclass(type(left), (*ARRAYS, *CONTAINERS, DynamicShapeArray))
            if (
                self.in_place
                and hasattr(type(left), special)
                and not is_known
                and not users_method(left, special)
            ):
                raise session.give_up(f"it writes into a {left.__class__.__name__}")
        if type(left) in _BUILT_IN and type(right) in _BUILT_IN:
            return left, right
        if type(left) not in _ARITHMETIC or type(right) not in _ARITHMETIC:
            if instead := special_methods.operator(session, self.name, self.in_place, left, right):
                return instead, None
            if self.in_place and type(left) in ARRAYS and not has_units(right):
                right = as_array(session, np.asarray(right) if labels_of(right) else right)
            elif type(left) is Labelled or type(right) is Labelled:
                if type(left) is Labelled or self.in_place:
                    return up_to_date(session, left), up_to_date(session, right)
                return Instead(
                    operate, self.name, OPERATORS[self.name], up_to_date(session, left), right
                ), None
            elif libraries.is_foreign(left) or libraries.is_foreign(right):
                return Instead(
                    libraries.operate, session, self.name, self.in_place, left, right
                ), None
        if not (self.in_place and type(left) is list):
            left = up_to_date(session, left)
        right = up_to_date(session, right)
        if type(left) in PLAIN_TYPES or type(right) in PLAIN_TYPES:
            session.operation_count += _SMALL_ARRAY_OPERATIONS
        growth: Any = "matrix" if self.name == "matmul" else "broadcast"
        left, right = placed(session, (left, right), growth, in_place=self.in_place)
        if self.in_place and type(left) in ARRAYS:
            left = writable(session, left, right)
        return left, right


operator_hook: Callable[[str, bool], Operator] = functools.cache(Operator)


class _GetItem(Hook):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        container, key = operands
        session = active()
        if session is None:
            return key, container
        if type(container) in _BUILT_IN and type(key) in _INERT:
            if session.speculating:
                session.note_use(container, 0)
            return key, container
        if session.speculating:
            session.note_use(container, 0)
            session.note_use(key)
            if type(key) is Traced and is_variable(key) and are_numbers(container):
                return key, Instead(number_at, container)
        if type(container) in ARRAYS or issubclass(type(container), DynamicShapeArray):
            container, key, _ = _array_subscript(session, container, key, None)
        elif instead := special_methods.instead_of(session, container, "__getitem__"):
            container = instead
        elif isinstance(container, dict):
            key = _real_key(session, key)
            if hasattr(container, "__missing__") and _is_hashable(key):  # which may store
                session.journal.note(Item(container, key))
        elif (container is np.r_ or container is np.c_) and is_traced(up_to_date(session, key)):
            container, key = Instead(concatenated, container), up_to_date(session, key)
        elif libraries.is_foreign(container):
            container = Instead(libraries.call, session, container.__getitem__)
        return key, container


class _SetItem(Hook):
    def __getitem__(self, operands: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        value, container, key = operands
        session = active()
        if session is None:
            return key, container, value
        if session.speculating:
            session.note_use(container, 0)
            session.note_use((key, value) if type(container) not in CONTAINERS else key)
        if holds_objects(container):
            session.journal.note_contents(owner_of(container))
        elif type(container) in ARRAYS or issubclass(type(container), DynamicShapeArray):
            container, key, value = _array_subscript(session, container, key, value)
            container = writable(session, container, (key, value))
        elif instead := special_methods.instead_of(session, container, "__setitem__"):
            container = instead
        elif isinstance(container, dict):
            key = _real_key(session, key)
            session.journal.note(Item(container, key) if _is_hashable(key) else None)
        elif isinstance(container, CONTAINERS):
            session.journal.note_contents(container)
        elif libraries.is_foreign(container) and hasattr(container, "__setitem__"):
            container = Instead(libraries.call, session, container.__setitem__)
        elif session.speculating:
            raise session.give_up(f"it stores into a {container.__class__.__name__}")
        else:
            session.escaped = True
        return key, container, value


def _real_key(session: Session, key: Any) -> Any:
    key = materialised(key)
    is_needed = session.can_break and is_variable(key)
    return fetched(key, "a traced value is used as a key", arrays=False) if is_needed else key


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _array_subscript(session: Session, array: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    array, value = up_to_date(session, array), as_array(session, value)
    if type(key) is not int:
        key = as_array(session, key)
    array, key, value = placed(session, (array, key, value), None)
    if type(array) is not Traced and is_traced((key, value)):
        array = as_traced(session, array)
    return array, key, value


class _DeleteItem(Hook):
    def __getitem__(self, container: Any) -> Any:
        if (session := active()) and isinstance(container, CONTAINERS):
            session.note_use(container, 0)
            session.journal.note_contents(container)
        elif session and session.speculating:
            raise session.give_up(f"it deletes from a {container.__class__.__name__}")
        return container


class _Named(Hook):
    def __init__(self, name: str) -> None:
        self.name = name


class Attribute(_Named):
    def __getitem__(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Traced or kind in _BUILT_IN or (session := active()) is None:
            return thing
        if issubclass(kind, np.ndarray):
            return thing if self.name in _METADATA else up_to_date(session, thing)
        return special_methods.attribute(session, thing, self.name) or thing


class SetAttribute(_Named):
    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        value, thing = operands
        session = active()
        if (
            session
            and session.speculating
            and type(thing) in (*ARRAYS, Labelled)
            and self.name not in ("real", "imag", "flat")
        ):
            raise session.give_up(f"it sets an array's `{self.name}`")
        if session is None or type(thing) is Traced:
            return thing, value
        if type(thing) in PLAIN_TYPES:
            if self.name in ("real", "imag", "flat"):
                thing, _, value = _array_subscript(session, thing, ..., value)
                thing = writable(session, thing, value)
            return thing, value
        session.note_store(thing, self.name)
        if instead := special_methods.setting(session, thing, self.name):
            return instead, value
        if libraries.is_foreign(thing):
            return Instead(libraries.call, session, setattr, thing), value
        return thing, value


class DeleteAttribute(_Named):
    def __getitem__(self, thing: Any) -> Any:
        if session := active():
            session.note_store(thing, self.name)
        return thing


class Operand(_Named):
    """For an instruction that calls one special method of one operand."""

    def __getitem__(self, thing: Any) -> Any:
        kind = type(thing)
        if kind in _INERT or (session := active()) is None:
            return thing
        session.note_use(thing, 0 if self.name == "__iter__" else 4)
        if self.name == "__format__":
            session.makes_text = True
            libraries.require_up_to_date(session, format, thing := up_to_date(session, thing))
            return thing
        if kind in _BUILT_IN:
            return thing
        if issubclass(kind, np.ndarray) or kind is Traced:
            thing = up_to_date(session, thing)
            if self.name == "__iter__":  # an element may be written before it is reached
                return special_methods.elements(session, thing)
            return placed(session, (thing,), "linear" if self.name != "__contains__" else None)[0]
        return special_methods.instead_of(session, thing, self.name) or thing


class Interpolation(Hook):
    def __init__(self, conversion: int) -> None:
        self.conversion = (None, "s", "r", "a")[conversion]

    def __getitem__(self, parts: tuple[Any, ...]) -> Any:
        kind = importlib.import_module("string.templatelib").Interpolation
        return kind(*parts[:2], self.conversion, *parts[2:])


class _UpToDate(Hook):
    def __getitem__(self, thing: Any) -> Any:
        if type(thing) in _INERT or (session := active()) is None:
            return thing
        session.note_use(thing, 0)
        return up_to_date(session, thing) if type(thing) in PLAIN_TYPES else thing


class _Born(Hook):
    def __getitem__(self, container: Any) -> Any:
        return session.note_birth(container) if (session := active()) else container


class _Identity(Hook):
    """For `is`, which must see through the arrays that stand for others."""

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, Any]:
        left, right = operands
        if Traced in (type(left), type(right)) and left is not right and active():
            return True, is_same(left, right)
        return right, left


class _Callee(Hook):
    def __getitem__(self, function: Any) -> Any:
        if issubclass(type(function), Hook) or (session := active()) is None:
            return function
        if session.speculating:
            return callee(session, function)
        if known := session.callees.get(id(function)):
            return known[1]
        found, kind = callee(session, function), type(function)
        if kind in _LASTING or (kind is FunctionType and function.__closure__ is None):
            owner = getattr(function, "__self__", None) if kind is BuiltinFunctionType else None
            if owner is None or type(owner) is ModuleType:
                session.callees[id(function)] = function, found
        return found


GET_ITEM, SET_ITEM, DELETE_ITEM = _GetItem(), _SetItem(), _DeleteItem()
UP_TO_DATE, CALLEE, BORN, IDENTITY = _UpToDate(), _Callee(), _Born(), _Identity()
