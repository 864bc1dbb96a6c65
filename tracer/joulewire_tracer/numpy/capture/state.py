"""What a function has stored, taken back out until the reply gives real arrays to put there."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from joulewire_protocol.tensors import Array
from joulewire_tracer.core.recording import refuse
from joulewire_tracer.core.values import Value
from joulewire_tracer.numpy.array import Traced, Wrapper, known_scalar, require_live
from joulewire_tracer.numpy.capture.arguments import Arguments, ArrayArgument
from joulewire_tracer.numpy.capture.journal import (
    ABSENT,
    Contents,
    Place,
    attribute_place,
    attributes_of,
)
from joulewire_tracer.numpy.capture.reach import Reach
from joulewire_tracer.numpy.capture.session import Session
from joulewire_tracer.numpy.dynamic_shapes import DynamicShapeArray
from joulewire_tracer.numpy.layout import Layout, dense
from joulewire_tracer.numpy.lifting import is_variable
from joulewire_tracer.numpy.outside import OutsideStorage
from joulewire_tracer.numpy.storage import Lens, Storage
from joulewire_tracer.numpy.text import require_real_text
from joulewire_tracer.program.signature import in_form, standalone
from joulewire_tracer.program.structure import children, refilled

_Recipe = Callable[[Sequence[Any]], Any]  # makes a real object from the graph's outputs


class _Change(NamedTuple):
    place: Place
    old: Any
    new: Any


class State:
    """Its methods are called in order: `find`, `plan`, `withdraw`, and `commit` or `roll_back`."""

    def __init__(self, session: Session, arguments: Arguments) -> None:
        self._session, self._arguments = session, arguments
        self._copies = {id(each.given): each for each in arguments.containers.values()}
        self.reach: Reach | None = None
        self._changes: list[_Change] = []
        self._recipes: dict[int, _Recipe] = {}
        self._real: dict[int, Any] = {}
        self._writes: list[tuple[Array, int]] = []  # a destination, and the number of its output
        self._backups: list[tuple[Array, Array]] = []
        self._outputs: Sequence[Any] = ()
        self.has_arrays = False

    def find(self, roots: Iterable[Any]) -> None:
        """Notes the changes to what can be reached from `roots` and the function's globals."""
        session = self._session
        self._backups = list(session.outside.backups())
        if not (session.journal.entries or session.escaped):
            return
        reach = self.reach = Reach(session, (each.given for each in self._copies.values()))
        reach.walk_globals()
        reach.walk(roots)
        for place, old in session.journal.entries.values():
            if id(place.holder) in reach.seen and place.differs(old, new := place.get()):
                self._changes.append(_Change(place, old, new))
        for copy in self._copies.values():
            if changes := _changes_to(copy.example, copy.given, copy.first):
                if any(each.place.holder is copy.example for each in self._changes):
                    session.refusal = _changed_twice()
                    continue
                self._changes += changes
        reach.walk(part for each in self._changes for part in _parts(each.place, each.new))
        self._adopt_places()
        self.has_arrays = any(
            reach.holds(part) or isinstance(part, np.ndarray)
            for each in self._changes
            for part in (*_parts(each.place, each.new), *_parts(each.place, each.old))
        )

    def _adopt_places(self) -> None:
        """Adds the places that no hook saw a store into, such as those of new objects."""
        assert self.reach is not None
        known = {each.place.identity for each in self._changes}
        for place in self.reach.places:
            whole = (Contents, id(place.holder), None)
            if not known & {place.identity, whole} and id(place.holder) not in self._copies:
                new = place.get()
                old = self._without_ours(place, new) if type(place) is Contents else ABSENT
                self._changes.append(_Change(place, old, new))
                known.add(place.identity)

    def _without_ours(self, place: Place, items: list[Any]) -> list[Any]:
        assert self.reach is not None
        width = 2 if isinstance(place.holder, dict) else 1
        entries = [items[i : i + width] for i in range(0, len(items), width)]
        return [
            part for entry in entries if not any(map(self.reach.holds, entry)) for part in entry
        ]

    def include(self, returned: Any) -> None:
        """Adds an object that the function returns, and whose arrays must become real too."""
        if self.reach is None:
            self.reach = Reach(self._session, (each.given for each in self._copies.values()))
        self.reach.walk([returned])

    def is_stored(self, thing: Any) -> bool:
        if (copy := self._copies.get(id(thing))) and _changes_to(*copy):
            return True
        return self.reach is not None and id(thing) in self.reach.seen

    def shares_memory_with(self, returned: Any) -> bool:
        """Whether the caller can also reach a returned array, other than as an argument."""
        if type(returned) is not Traced:
            return type(returned) is np.ndarray
        storage = returned.storage
        if returned.form != "array" or any(
            a.whole.storage is storage for a in self._arguments.arrays
        ):
            return False
        if type(storage) is OutsideStorage:
            return True
        found = self.reach.found if self.reach else ()
        return any(type(each) is Traced and each.storage is storage for each in found)

    def _traced(self) -> list[tuple[Any, Traced]]:
        found = [
            each
            for each in (self.reach.found if self.reach else ())
            if id(each) not in self._copies
        ]
        return [(each, _array_in(each)) for each in found]

    def _written(self) -> list[OutsideStorage]:
        return [each for each in self._session.outside.written.values() if each.owner() is not None]

    def depends_on_inputs(self) -> bool:
        found = self.reach.found if self.reach else ()
        return (
            any(map(is_variable, found))
            or any(each.variable for each in self._written())
            or any(id(each) in self._copies for each in found)
        )

    def compute_here(self) -> None:
        """For a `Program`, which cannot store: whatever depends on no input becomes real now."""
        for storage in self._written():
            if storage.value is not None:
                storage.materialise()
        for thing, array in self._traced():
            real = array.actual() if type(array) is Traced else array
            self._recipes[id(thing)] = _constantly(real)
        self._adopt_all()

    def plan(self, output: Callable[[Value], int]) -> None:
        """Asks for the outputs that the real arrays will be made from."""
        for written in self._written():
            memory: Any = written.memory()
            for layout, part in written.pending_writes().items():
                self._writes.append((_view(memory, layout), output(require_live(part))))
        groups: dict[Storage, list[tuple[Any, Traced]]] = {}
        for thing, array in self._traced():
            if type(array) is Traced:
                groups.setdefault(array.storage, []).append((thing, array))
            else:
                self._recipes[id(thing)] = _constantly(array)
        inputs = {each.whole.storage: each for each in self._arguments.arrays}
        for storage, members in groups.items():
            whole = None
            if len(members) > 1 and storage.shape and type(storage) is not Lens:
                whole = functools.cache(functools.partial(output, require_live(storage.read())))
            for thing, array in members:
                self._recipes[id(thing)] = _recipe(array, inputs.get(storage), whole, output)
        self._adopt_all()

    def _adopt_all(self) -> None:
        if self.reach is not None:
            self._adopt_places()
        for each in self._changes:
            for part in _parts(each.place, each.new):
                require_real_text(part)

    def withdraw(self) -> None:
        for place, old, _ in reversed(self._changes):
            place.put(old)

    def roll_back(self) -> None:
        """After `withdraw`, leaves the arrays that were written in place as they were, too."""
        for array, old in self._backups:
            array[...] = old
        self._backups.clear()

    @property
    def is_empty(self) -> bool:
        return not (
            self._recipes or self._writes or self.has_arrays or self._session.outside.written
        )

    @property
    def changes_nothing(self) -> bool:
        """Unlike `is_empty`, it counts the stores that need no reply."""
        return self.is_empty and not (self._changes or self._backups)

    def commit(self, outputs: Sequence[Any]) -> None:
        self._backups.clear()
        self._outputs = list(map(standalone, outputs))
        for destination, index in self._writes:
            destination[...] = outputs[index]
        for place, old, new in self._changes:
            place.redo(
                old, list(map(self.real, new)) if type(place) is Contents else self.real(new)
            )
        for thing in self.reach.found if self.reach else ():
            if type(thing) is Traced and thing.form == "array":
                _back_with(thing, self.real(thing))

    def real(self, thing: Any) -> Any:
        """What takes the place of `thing` after the call."""
        key = id(thing)
        if key in self._copies:
            return self._copies[key].example
        if key not in self._real:
            if key in self._recipes:
                real = self._recipes[key](self._outputs)
                self._real[key] = thing.around(real) if issubclass(type(thing), Wrapper) else real
            elif issubclass(type(thing), tuple) and self.reach and self.reach.holds(thing):
                self._real[key] = refilled(thing, map(self.real, thing))
        return self._real.get(key, thing)


def _array_in(thing: Any) -> Any:
    if issubclass(type(thing), DynamicShapeArray):
        return thing.resolved()
    return thing.array if issubclass(type(thing), Wrapper) else thing


def _changed_twice() -> Any:
    return refuse(
        "the function changes a container both as its argument and under another name",
        "reach it in one way only",
    )


def _parts(place: Place, value: Any) -> Sequence[Any]:
    return value if type(place) is Contents else (value,)


def _changes_to(example: Any, given: Any, first: dict[Any, Any]) -> list[_Change]:
    """What the function did to the copy of a container, as changes to the container."""
    if isinstance(example, tuple):
        return []
    now = children(given)
    if isinstance(example, dict | list):
        if list(now) == list(first) and all(map(operator.is_, now.values(), first.values())):
            return []
        return [_Change(Contents(example), Contents(example).get(), Contents(given).get())]
    before = (attributes_of(example) or {}) | first
    now = (attributes_of(given) or {}) | now
    changes = []
    for name in before | now:
        place = attribute_place(example, name)
        if place is not None and now.get(name, ABSENT) is not before.get(name, ABSENT):
            changes.append(_Change(place, place.get(), now.get(name, ABSENT)))
    return changes


def _constantly(real: Any) -> _Recipe:
    return lambda outputs: real


def _view(memory: Array, layout: Layout, *, writeable: bool = True) -> Array:
    size = memory.itemsize
    if 0 in layout.shape:
        return np.empty(layout.shape, memory.dtype)
    strides = [stride * size for stride in layout.strides]
    view: Array = np.ndarray(layout.shape, memory.dtype, memory, layout.offset * size, strides)
    view.flags.writeable &= writeable
    return view


def _view_of_argument(memory: Array, array: Traced) -> Array:
    shape, strides, offset = array.placed
    size = memory.itemsize
    start = as_strided(memory, (2,), (offset * size,))[1:]
    steps = [stride * size for stride in strides]
    return as_strided(start, shape, steps, writeable=array.writeable)


def _recipe(
    array: Traced,
    argument: ArrayArgument | None,
    whole: Callable[[], int] | None,
    output: Callable[[Value], int],
) -> _Recipe:
    """Arrays that share a storage go on sharing memory, with each other and with the caller's."""
    storage, layout, writeable = array.storage, array.layout, array.writeable
    if (known := known_scalar(array)) is not None:
        return _constantly(known)
    if argument is not None and array is argument.given:
        return _constantly(argument.example)
    if (original := array.original()) is not None and original.shape == array.shape:
        return _constantly(original)
    if argument is not None and argument.memory is not None and array.size:
        return _constantly(_view_of_argument(argument.memory, array))
    memory = storage.memory() if type(storage) is OutsideStorage else None
    if memory is None and storage.concrete:
        memory = storage.elements()
    if memory is not None:
        return _constantly(in_form(_view(memory, layout, writeable=writeable), array.form))
    if whole is None:
        index, form = output(require_live(array.read())), array.form
        return lambda outputs: in_form(outputs[index], form)
    index, form = whole(), array.form
    return lambda outputs: in_form(_view(outputs[index], layout, writeable=writeable), form)


def _back_with(array: Traced, real: Any) -> None:
    """A traced array that cannot be replaced, as in a generator's frame, acts as the real one."""
    if type(real) is np.ndarray and not array.storage.concrete:
        array.storage = Storage(real.dtype, real.shape, None)
        array.storage.buffer, array.layout = (
            np.ascontiguousarray(real).reshape(real.shape),
            dense(real.shape),
        )
