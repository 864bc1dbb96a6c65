"""The traces that can be reused, under their keys.

A trace is kept once calls with one key have given the same program and left the key as they found
it. Another thread could change a value and change it back during a trace, so among threads more
calls must agree, and twice as many after each change that is seen.

There is no lock: each step on the shared dicts is atomic, and a race can only lose an entry.
"""

import collections
import contextlib
import functools
import itertools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from joulewire_protocol.tensors import Array
from joulewire_tracer.core.recording import ACTIVE
from joulewire_tracer.core.segments import Server
from joulewire_tracer.numpy.capture.reuse.keys import Key, Unkeyable
from joulewire_tracer.numpy.capture.tracing import MUCH_CLIENT_SECONDS, TracedCall, trace_call
from joulewire_tracer.numpy.outside import owner_of
from joulewire_tracer.program.frozen import TracedProgram
from joulewire_tracer.program.signature import Binding, Path

MAX_ENTRIES = 256
MAX_BYTES = 2**28
_MAX_HINTS = 4096
_FREE_MISSES = 8  # in a row; after these, more and more calls go without a key
_MAX_SKIPPED = 32
_TRACES_AMONG_THREADS = 8
_TOKEN_BYTES, _NODE_BYTES = 64, 1024  # about the memory that each takes
# What takes as long as comparing so many bytes:
_TOKEN_COST, _NODE_COST, _TRACE_COST, _CONSTANT_BYTE_COST = 2**10, 2**17, 2**21, 8
_QUIET_MODES = frozenset({"ignore", "warn", "raise"})


@dataclass(slots=True)
class _History:
    """Of the calls of one code object or class. It only steers the effort, so may be another's."""

    attributes: frozenset[str] = frozenset()
    misses: int = 0
    races: int = 0  # the times that a key changed during a trace
    to_skip: int = 1  # most functions are called once


@dataclass(slots=True)
class _Entry:
    program: TracedProgram
    notes: tuple[str, ...]
    paths: list[Path]
    contents: list[bytes]  # of the key's large arrays
    nbytes: int
    kept: list[Any]  # what the key names by its id, and the weak references that evict the entry
    last_used: int


class _Reading(NamedTuple):
    """All that a call depends on, as it is at one moment."""

    tokens: tuple[Any, ...]  # the key's, and the settings
    key: Key
    filters: Any

    def holds(self, contents: list[bytes]) -> bool:
        """Equal tokens have settled the sizes and strides. Dense memory is compared in place."""
        for array, earlier in zip(self.key.large, contents, strict=True):
            if not earlier.startswith(_dense(array)):
                return False
        return True


_ENTRIES: dict[tuple[Any, ...], _Entry] = {}
_STREAKS: dict[int, tuple[str, int]] = {}  # a digest, and how often in a row; by the tokens' hash
_HISTORIES: dict[int, _History] = {}
_CLOCK = itertools.count()


class Lookup:
    """One call of a function. Unless a trace is `reused`, call `trace`."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], server: Server
    ) -> None:
        self._function, self._arguments, self._server = function, arguments, server
        self._history = history = _history_of(function)
        self._before: _Reading | None = None
        self.reused: TracedCall | None = None
        if history.to_skip > 0:
            history.to_skip -= 1
            return
        self._before = reading = self._read()
        if reading and (entry := _ENTRIES.get(reading.tokens)) and reading.holds(entry.contents):
            history.misses, self.reused = 0, _repeated(entry, reading.key)
        else:
            history.misses += 1
            history.to_skip = min(history.misses - _FREE_MISSES, _MAX_SKIPPED)

    def trace(self) -> TracedCall:
        before, history = self._before, self._history
        if before is None:
            return trace_call(self._function, self._arguments, server=self._server)
        digest, count = _STREAKS.pop(hashed := hash(before.tokens), ("", 0))
        needed = (2 if threading.active_count() == 1 else _TRACES_AMONG_THREADS) << history.races
        is_last = count + 1 >= needed
        contents = [bytes(_dense(each)) for each in before.key.large] if is_last else []
        with _noting_warnings() as warned:
            call = trace_call(self._function, self._arguments, server=self._server)
        if warned or not _is_reusable(call, before):
            return call
        _make_room(_STREAKS)
        if call.program.digest != digest:
            _STREAKS[hashed] = call.program.digest, 1
        elif not (after := self._read()) or after.tokens != before.tokens:
            history.races += 1
        elif not is_last:
            _STREAKS[hashed] = digest, count + 1
            history.misses = history.to_skip = 0
        elif after.holds(contents):
            _store(before, call, contents)
            history.misses = history.to_skip = 0
        return call

    def _read(self) -> _Reading | None:
        history, server, modes = self._history, self._server, np.geterr().values()
        if ACTIVE.get() is not None or not _QUIET_MODES.issuperset(modes) or np.geterrcall():
            return None
        try:
            key = Key(self._function, self._arguments, attributes := history.attributes)
            while key.mentioned is not attributes:
                history.attributes = attributes = key.mentioned
                key = Key(self._function, self._arguments, attributes)
        except (Unkeyable, RecursionError, TypeError):  # a class may be unhashable
            return None
        filters = _warning_filters()
        theirs = tuple([each for each in tuple(filters) if type(each[1]) is not _Spy])
        settings = (server.keeps_results, server.interprets, *modes, id(filters), theirs)
        return _Reading((*settings, *key.tokens), key, filters)


def _make_room(hints: dict[int, Any]) -> None:
    if len(hints) >= _MAX_HINTS:
        hints.clear()


def _history_of(function: Any) -> _History:
    while type(function) is MethodType or type(function) is functools.partial:
        function = function.__func__ if type(function) is MethodType else function.func
    identity = id(function.__code__ if type(function) is FunctionType else type(function))
    _make_room(_HISTORIES)
    return _HISTORIES.get(identity) or _HISTORIES.setdefault(identity, _History())


def _dense(array: Array) -> Any:
    """Its bytes, in an order that only its strides decide."""
    array = array.T if array.flags.f_contiguous else array
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _repeated(entry: _Entry, key: Key) -> TracedCall:
    assert entry.program.signature is not None
    entry.last_used = next(_CLOCK)
    call = TracedCall(None)
    call.program, call.notes = entry.program, entry.notes
    call.binding = Binding(entry.program.signature, list(zip(key.inputs, entry.paths, strict=True)))
    return call


def _is_reusable(call: TracedCall, reading: _Reading) -> bool:
    """A call that computes much in the client must go on saying so, with that call's figure."""
    sent, inputs = [each for each, _ in call.binding.found], reading.key.inputs
    return (
        call.is_repeatable
        and call.client_seconds < MUCH_CLIENT_SECONDS
        and len(sent) == len(inputs)
        and all(map(operator.is_, sent, inputs))
        and _is_worth_keeping(call, reading)
    )


def _is_worth_keeping(call: TracedCall, reading: _Reading) -> bool:
    """Not if comparing takes longer than tracing, as for one row of a huge table."""
    comparing = _compared_bytes(reading) + _TOKEN_COST * len(reading.tokens)
    captured = sum(each.nbytes for each in call.program.constants)
    tracing = _TRACE_COST + _NODE_COST * call.step_count + _CONSTANT_BYTE_COST * captured
    return comparing <= tracing and _kept_bytes(call, reading) <= MAX_BYTES


def _compared_bytes(reading: _Reading) -> int:
    texts = sum(len(each) for each in reading.tokens if type(each) in (str, bytes))
    return texts + sum(each.nbytes for each in reading.key.large)


def _kept_bytes(call: TracedCall, reading: _Reading) -> int:
    captured = sum(each.nbytes for each in call.program.constants)
    objects = _TOKEN_BYTES * len(reading.tokens) + _NODE_BYTES * call.step_count
    return _compared_bytes(reading) + captured + objects


def _store(reading: _Reading, call: TracedCall, contents: list[bytes]) -> None:
    """The entry has only copies of the caller's arrays, and goes when a large original does."""
    evict = functools.partial(_ENTRIES.pop, reading.tokens)
    watchers = [weakref.ref(owner_of(each), evict) for each in reading.key.large]
    _ENTRIES[reading.tokens] = _Entry(
        call.program,
        call.notes,
        [path for _, path in call.binding.found],
        contents,
        _kept_bytes(call, reading),
        [reading.filters, *watchers],
        next(_CLOCK),
    )
    total = 0
    latest_first = sorted(_ENTRIES.copy().items(), key=lambda pair: -pair[1].last_used)
    for count, (tokens, entry) in enumerate(latest_first, 1):
        total += entry.nbytes
        if count > MAX_ENTRIES or total > MAX_BYTES:
            _ENTRIES.pop(tokens, None)


def _warning_filters() -> Any:
    """From Python 3.14, a context may have its own."""
    return warnings._get_filters() if hasattr(warnings, "_get_filters") else warnings.filters


@contextlib.contextmanager
def _noting_warnings() -> Iterator[Sized]:
    """Adds a filter that matches nothing, and notes that it was asked, by any thread.

    `catch_warnings` is not safe with threads, and would make warnings that show once show again.
    """
    asked: collections.deque[str] = collections.deque(maxlen=1)
    filters, spy = _warning_filters(), ("default", _Spy(asked.append), Warning, None, 0)
    filters.insert(0, spy)
    try:
        yield asked
    finally:
        try:
            filters.remove(spy)
        except ValueError:
            asked.append("the filters were reset")


class _Spy:
    """Takes the place of a filter's regular expression."""

    pattern = "(?!)"

    def __init__(self, match: Callable[[str], None]) -> None:
        self.match = match
