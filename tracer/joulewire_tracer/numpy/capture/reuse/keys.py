"""Describes all that a call can read, without running any of the user's code."""

import abc
import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Iterable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from joulewire_protocol.tensors import DTYPE_NAMES, Array
from joulewire_tracer.core.sources import user_file
from joulewire_tracer.numpy.capture.journal import ABSENT, Member, attributes_of, class_member
from joulewire_tracer.numpy.capture.reuse.allowed import IMPLICIT_ATTRIBUTES, PURE, is_pure
from joulewire_tracer.numpy.capture.reuse.names import Chain, names_in
from joulewire_tracer.program.signature import Placeholder
from joulewire_tracer.program.structure import lookalike

_MAX_TOKENS = 2**14
_SMALL_BYTES = 1024  # the elements of an array up to this size are in the key itself
_SAMPLED = 16  # of a larger one, so that most arrays of one shape get keys of their own
_OWNS_DATA = 1 << 2  # among an array's flags
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_EXACT = frozenset({type(None), bool, int, str, bytes})  # equal values cannot be told apart
_SCALARS = frozenset(dtype.type for dtype in DTYPE_NAMES)
_DTYPES = frozenset(map(type, DTYPE_NAMES))
_bits = struct.Struct("d").pack

# What a class holds about itself; and the methods that only text, a store or a subclass would run.
_INERT_NAMES = """
    module doc dict weakref slots slotnames annotations annotate annotate_func annotations_cache
    classdictcell firstlineno static_attributes match_args orig_bases abstractmethods
    dataclass_fields dataclass_params replace repr str format setattr delattr init_subclass
"""
_INERT = frozenset(f"__{name}__" for name in _INERT_NAMES.split())
_UNUSED_BY_INSTANCES = _INERT | {"__init__", "__post_init__"}
_OPAQUE = frozenset({
    "__getattr__", "__getattribute__", "__get__",
    "__array__", "__array_interface__", "__array_struct__", "__dlpack__",
})  # fmt: skip
_NAMEDTUPLE: Any = lookalike("Specimen", ("field",))
_NAMEDTUPLES_OWN = (_NAMEDTUPLE._make.__code__, _NAMEDTUPLE.__getnewargs__.__code__)
_FIELD = type(_NAMEDTUPLE.field)
_DESCRIPTORS = frozenset({staticmethod, classmethod, property, MemberDescriptorType, _FIELD})

# The kinds of value that are nothing but their parts.
_PARTS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys([tuple, list, set, frozenset], lambda items: items),
    **dict.fromkeys([range, slice], operator.attrgetter("start", "stop", "step")),
    dict: lambda items: (*items, *items.values()),
    complex: operator.attrgetter("real", "imag"),
    MethodType: operator.attrgetter("__func__", "__self__"),
    functools.partial: operator.attrgetter("func", "args", "keywords", "__dict__"),
}


class Unkeyable(Exception):
    """The call can reach something whose effects or state cannot be known."""


class Key:
    """Two calls read the same if their `tokens` are equal and their `large` arrays are the same.

    Each value gives its type before its contents, and each container its length. A value that is
    met again gives the number of its first meeting, so that `is` has the same answers too.
    `attributes` must hold every name that the code mentions: if `mentioned` has more, try again.
    """

    def __init__(self, function: Any, arguments: tuple[Any, ...], attributes: frozenset[str]):
        self.tokens: list[Any] = [len(arguments)]
        self.inputs: list[Any] = []  # in the graph's order
        self.large: list[Array] = []
        self._captured: list[Array] = []  # the arrays that are not inputs
        self.mentioned = self._attributes = attributes
        self._seen: dict[int, tuple[int, Any]] = {}
        self._given: dict[int, int] = {}  # the inputs, and the containers around them
        self._classes: set[tuple[int, bool]] = set()
        self._value(function)
        for each in arguments:
            self._argument(each)
        self.tokens += [self._seen[each][0] if each in self._seen else None for each in self._given]
        self._require_apart()

    def _require_apart(self) -> None:
        """A trace refuses some uses of memory that is both an input and a captured array."""
        views = [each for each in self._captured if not each.flags.owndata]
        for given in self.inputs if self._captured else ():
            if type(given) is np.ndarray:
                others = views if given.flags.owndata else self._captured
                if id(given) in self._seen or any(np.may_share_memory(given, e) for e in others):
                    raise Unkeyable

    def _argument(self, thing: Any) -> None:
        """Goes through containers as `Arguments` does."""
        kind, tokens = type(thing), self.tokens
        if kind is np.ndarray:
            self._layout(thing)
            self.inputs.append(thing)
        elif issubclass(kind, Placeholder):
            tokens += (Placeholder, thing.dtype, tuple(thing.shape))
            self.inputs.append(thing)
        elif kind is tuple or kind is list:
            tokens += (kind, len(thing))
            self._each(self._argument, thing)
        elif kind is dict:
            tokens += (kind, len(thing))
            self._each(self._value, thing)
            self._each(self._argument, thing.values())
        elif issubclass(kind, tuple):
            if kind.__iter__ is not tuple.__iter__:
                raise Unkeyable
            self._instance(thing, self._argument)
        elif kind not in _EXACT and (fields := class_member(kind, "__dataclass_fields__")):
            self._record(thing, fields)
        else:
            self._value(thing)
            return
        tokens.append(self._given.setdefault(id(thing), len(self._given)))

    def _record(self, thing: Any, declared: Iterable[str]) -> None:
        self._mention(declared)
        self._class(type(thing))
        names, held = [each.name for each in dataclasses.fields(thing)], _held_by(thing)
        for name in names:
            if name not in held or type(class_member(type(thing), name)) is property:
                raise Unkeyable
            self.tokens.append(name)
            self._argument(held[name])
        self._members({name: each for name, each in held.items() if name not in names})

    def _each(self, describe: Callable[[Any], None], things: Any) -> None:
        if len(self.tokens) + len(things) > _MAX_TOKENS:
            raise Unkeyable
        for each in tuple(things):
            describe(each)

    def _value(self, thing: Any) -> None:
        tokens, seen, identity = self.tokens, self._seen, id(thing)
        if identity in PURE:
            tokens += (id, identity)
            return
        if identity in seen:
            tokens.append(seen[identity][0])
            return
        seen[identity] = len(seen), thing
        kind = type(thing)
        if kind in _EXACT:
            tokens += (kind, thing)
        elif kind is float:
            tokens += (kind, _bits(thing))
        elif kind is FunctionType and user_file(thing.__code__.co_filename, thing.__globals__):
            self._function(thing)
        elif kind is np.ndarray:
            self._layout(thing)
            self._captured.append(thing)
            if thing.nbytes > _SMALL_BYTES:
                self.large.append(thing)
                thing = thing.flat[:_SAMPLED]
            tokens.append(thing.tobytes())
        elif kind in _SCALARS:
            tokens += (kind, thing.tobytes())
        elif kind in _DTYPES and thing in DTYPE_NAMES and thing.metadata is None:
            tokens.append(kind)
        elif parts := _PARTS.get(kind):
            items = parts(thing)
            tokens += (kind, len(items))
            self._each(self._value, items)
        elif kind is SimpleNamespace:  # whose `==` reads every attribute
            tokens.append(kind)
            self._members(vars(thing))
            self._mention(vars(thing))
        elif is_pure(thing):
            tokens += (id, identity)
        elif kind is type:
            tokens.append(type)
            self._class(thing, may_be_called=True)
        else:
            self._instance(thing, self._value)

    def _layout(self, array: Array) -> None:
        dtype = array.dtype
        if dtype not in DTYPE_NAMES or (array.base is not None and "base" in self._attributes):
            raise Unkeyable
        flags = array.flags.num if "flags" in self._attributes else array.flags.num & ~_OWNS_DATA
        self.tokens += (np.ndarray, type(dtype), array.shape, array.strides, flags)

    def _function(self, function: Any) -> None:
        names, namespace = names_in(function.__code__), function.__globals__
        if not names.is_allowed or type(namespace) is not dict:
            raise Unkeyable
        self.tokens.append(names)
        self._mention(names.attributes)
        for name, chain in names.globals:
            found = namespace.get(name, ABSENT)
            self._chain(
                function.__builtins__.get(name, ABSENT) if found is ABSENT else found, chain
            )
        for index, chain in names.cells:
            try:
                found = function.__closure__[index].cell_contents
            except ValueError:
                raise Unkeyable from None
            self._chain(found, chain)
        self._value(function.__defaults__)
        self._value(function.__kwdefaults__)
        self._members(function.__dict__, skipped="__wrapped__")

    def _mention(self, names: Iterable[str]) -> None:
        if not self.mentioned.issuperset(names):
            self.mentioned = self.mentioned.union(names)

    def _chain(self, thing: Any, chain: Chain) -> None:
        """A module is allowed only on the way to one of its members. So a class is not called."""
        for name in chain:
            kind = type(thing)
            if kind is ModuleType:
                thing = thing.__dict__.get(name, ABSENT)
            elif (kind is type or kind is abc.ABCMeta) and id(thing) not in PURE:
                self._class(thing)
                return
            else:
                break
        if thing is ABSENT:
            raise Unkeyable
        self._value(thing)

    def _instance(self, thing: Any, describe_item: Callable[[Any], None]) -> None:
        self.tokens.append(object)
        self._class(type(thing))
        self._members(_held_by(thing))
        if issubclass(type(thing), tuple):
            self.tokens.append(tuple.__len__(thing))
            self._each(describe_item, tuple(tuple.__iter__(thing)))

    def _members(self, members: dict[str, Any], skipped: str = "") -> None:
        for name, member in members.copy().items() if members else ():
            if type(name) is not str or (name[:2] == "__" and name != skipped):
                raise Unkeyable
            if name in self._attributes or name in IMPLICIT_ATTRIBUTES:
                self.tokens.append(name)
                self._value(member)
        self.tokens.append(None)

    def _class(self, kind: type, *, may_be_called: bool = False) -> None:
        """Every method that could run counts as code that the function reaches."""
        tokens, seen = self.tokens, self._seen
        tokens += (super, seen.setdefault(id(kind), (len(seen), kind))[0], may_be_called)
        if (id(kind), may_be_called) in self._classes:
            return
        self._classes.add((id(kind), may_be_called))
        if type(kind) is not type and (may_be_called or type(kind) is not abc.ABCMeta):
            raise Unkeyable
        skipped = _INERT if may_be_called else _UNUSED_BY_INSTANCES
        for base in kind.__mro__[:-1]:
            if base is tuple:
                tokens.append(base)
                continue
            if not _is_plain(base):
                raise Unkeyable
            tokens.append(seen.setdefault(id(base), (len(seen), base))[0])
            for name, member in vars(base).copy().items():
                if name not in skipped and (
                    name in self._attributes or name in IMPLICIT_ATTRIBUTES or name[:2] == "__"
                ):
                    self._member(kind, name, member, may_be_called=may_be_called)
        tokens.append(None)

    def _member(self, owner: type, name: str, member: Any, *, may_be_called: bool) -> None:
        kind = type(member)
        function = member.__func__ if kind is staticmethod or kind is classmethod else member
        code = function.__code__ if type(function) is FunctionType else None
        if name in _OPAQUE:
            raise Unkeyable
        if not may_be_called and (
            code in _NAMEDTUPLES_OWN or (name == "__new__" and issubclass(owner, tuple))
        ):
            return
        self.tokens += (name, kind if kind in _DESCRIPTORS else None)
        if code and code.co_qualname.startswith("__create_fn__.") and not may_be_called:
            self.tokens.append(names_in(code))  # a dataclass's, which compares or hashes its fields
            self._mention([each for each in code.co_names if each[:2] != "__"])
        elif kind is _FIELD:
            self.tokens.append(member.__reduce__()[1][0])
        elif kind is not MemberDescriptorType:
            self._value(member.fget if kind is property else function)
        if kind is classmethod:
            self._class(owner, may_be_called=True)


def _is_plain(kind: type) -> bool:
    """Whether a class statement made it, so that its instances have no hidden state."""
    if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return False
    return kind.__base__ is not object or "__dict__" in vars(kind) or "__slots__" in vars(kind)


def _held_by(thing: Any) -> dict[str, Any]:
    """An object's own attributes, with those in slots."""
    held = attributes_of(thing) or {}
    for base in type(thing).__mro__[:-1]:
        for name, member in vars(base).copy().items() if vars(base).get("__slots__") else ():
            if type(member) is MemberDescriptorType:
                if name in held:
                    raise Unkeyable
                if (found := Member(thing, member).get()) is not ABSENT:
                    held = held | {name: found}
    return held
