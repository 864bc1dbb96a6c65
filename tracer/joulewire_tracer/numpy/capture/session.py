"""A trace of a user's function, with all that the hooks note on the way."""

from collections import Counter
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from joulewire_tracer.core.recording import ACTIVE, Scope, Trace, Uncapturable
from joulewire_tracer.core.values import Value
from joulewire_tracer.numpy.array import Traced
from joulewire_tracer.numpy.capture.journal import Journal, attribute_place, attributes_of
from joulewire_tracer.numpy.outside import OutsideArrays

_Thing = TypeVar("_Thing")


class Speculation(NamedTuple):
    """Of the innermost body that may yet be discarded."""

    first_birth: int
    lists_read: set[int]


class Pause(NamedTuple):
    """An arm that cannot be captured, and is taken where `test` holds; see `flow/pauses.py`."""

    test: Value
    error: Uncapturable


class Tails(dict[tuple[int, int], Any]):
    """The appends that are put off; see `flow/appends.py`."""

    def __init__(self) -> None:
        self.lists: dict[int, list[Any]] = {}


class Session(Trace):
    def __init__(self, entry: FrameType) -> None:
        super().__init__(entry)
        self.outside = OutsideArrays(self.root)
        self.journal = Journal()
        self.entered: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # each with its globals
        self.callees: dict[int, tuple[Any, Any]] = {}  # each with what is called in its place
        self.escaped = False  # whether code without hooks may have stored a traced array
        self.makes_text = False  # of an array or an object, which may show its address
        self.has_labelled = False  # whether an operand may stand for another library's array
        self.operation_count = 0  # of Python's own
        self.client_elements = 0  # that large operations have gone through in the client
        self.seeded: dict[int, tuple[Any, Scope]] = {}  # the generators given a seed, and where
        self.speculation: Speculation | None = None
        self.births: dict[int, tuple[Any, int]] = {}  # what was made while speculating, in order
        self.tails = Tails()
        self.pauses: list[Pause] | None = None  # in a loop that Python can take over
        self.region_count = 0
        self.failures: Counter[Any] = Counter()  # to capture each statement

    @property
    def diverts_writes(self) -> bool:
        """Whether even a write of plain values into a plain array may have to be recorded."""
        return self.speculating or self.has_aliases

    def note_birth(self, thing: _Thing) -> _Thing:
        if self.speculating and type(thing) is not Traced:
            self.births.setdefault(id(thing), (thing, len(self.births)))
            if (attributes := attributes_of(thing)) is not None:
                self.births.setdefault(id(attributes), (attributes, len(self.births)))
        return thing

    def is_born(self, thing: Any, speculation: Speculation) -> bool:
        return self.births.get(id(thing), (None, -1))[1] >= speculation.first_birth

    def note_use(self, thing: Any, depth: int = 4) -> None:
        """Called before code without hooks may look into `thing`, or use it up."""
        kind, speculation = type(thing), self.speculation
        if speculation is None or kind is Traced:
            return
        if issubclass(kind, list):
            speculation.lists_read.add(id(thing))
        if issubclass(kind, list | tuple | dict):
            for item in (thing.values() if issubclass(kind, dict) else thing) if depth else ():
                self.note_use(item, depth - 1)
        elif hasattr(kind, "__next__") and not self.is_born(thing, speculation):
            raise self.give_up("it takes items from an iterator")

    def close(self) -> None:
        super().close()
        self.outside.close()
        self.journal.entries.clear()
        self.entered.clear()
        self.callees.clear()

    def up_to_date(self, array: Any, *, always: bool = False) -> Any:
        return self.outside.traced(array) if always else self.outside.up_to_date(array)

    def note_store(self, thing: Any, name: str) -> None:
        self.journal.note(attribute_place(thing, name))


def active() -> Session | None:
    trace = ACTIVE.get()
    return trace if type(trace) is Session else None
