"""The verdict on each output: a comparison with the reference, then a second opinion.

Correct code can miss any fixed tolerance: a residual is all rounding, and a label flips at a
near-tie. So the reference is run again in ways that only round differently, and each element that
missed is held to how far those reruns move that same element. A bound taken over the whole output
would let its noisiest element excuse a wrong one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from joulewire_protocol.comparison import Comparison
from joulewire_protocol.comparison.elements import compare_elements, type_problem
from joulewire_protocol.comparison.tiles import tile, windows
from joulewire_protocol.comparison.tolerance import DEFAULT_RTOL, Tolerance, errors_between
from joulewire_protocol.errors import ComputationError, LimitError
from joulewire_protocol.graph import Block
from joulewire_protocol.graph.precision import with_precision
from joulewire_protocol.options import RunOptions
from joulewire_protocol.tensors import Array
from joulewire_service.executors import Executor
from joulewire_service.verification.rounding import Nudged, default_rtols
from joulewire_service.verification.runs import Excerpt, prepare, require_room, types_of

# An executor may be this many times as far from the reference as the reference's reruns are.
OWN_ERROR_MULTIPLE = 8
# A pair of opposite nudges nearly always upsets a near-tie; the rest are for large outputs.
NUDGED_PAIRS = 6
# Rounding explains most of what is left with each pair, so this many unexplained end the reruns.
_HOPELESS_ELEMENTS = 256
_BYTES_PER_DOUBT = 160  # an index, two values, two distances, and the temporaries of an update


class Judge(NamedTuple):
    reference: Executor
    options: RunOptions
    spare_bytes: int

    def compare(
        self, block: Block, arguments: Sequence[Array], actual: Sequence[Array]
    ) -> tuple[list[Comparison], str | None]:
        """A comparison for each output, and a note if they lack the second opinion."""
        options, types = self.options, types_of(arguments)
        expected = prepare(self.reference, block, types)(arguments)
        rtols = default_rtols(block, types)
        if options.precision != "native":
            narrowed = default_rtols(with_precision(block, types, options.precision), types)
            rtols = list(map(max, rtols, narrowed))
        outputs = [
            _Output(f"output {place}", *each, options)
            for place, each in enumerate(zip(actual, expected, rtols, strict=True))
        ]
        doubted = [place for place, output in enumerate(outputs) if output.deserves_reruns]
        note = None
        if doubted:
            part = Excerpt.for_outputs(block, types, doubted)
            inputs = [arguments[number] for number in part.inputs]
            try:
                self._reconsider(part.block, inputs, [outputs[place] for place in doubted])
            except LimitError as error:
                note = (
                    f"rounding may explain the mismatch, but there was no second opinion: {error}"
                )
        return [output.comparison for output in outputs], note

    def _reconsider(
        self, block: Block, arguments: Sequence[Array], outputs: Sequence["_Output"]
    ) -> None:
        spare_bytes = self.spare_bytes - sum(
            output.comparison.mismatches * _BYTES_PER_DOUBT + output.actual.size
            for output in outputs
        )
        require_room(block, types_of(arguments), spare_bytes)
        doubts = [_Doubts(output, self.options) for output in outputs]
        in_float64 = all(output.default_rtol <= DEFAULT_RTOL["float64"] for output in outputs)
        try:
            if not in_float64:
                self._rerun_in_float64(block, arguments, doubts, spare_bytes)
            if not all(each.settled for each in doubts):
                self._rerun_nudged(block, arguments, doubts, spare_bytes)
        finally:
            for each in doubts:
                each.close()

    def _rerun_in_float64(
        self, block: Block, arguments: Sequence[Array], doubts: list["_Doubts"], spare_bytes: int
    ) -> None:
        types = types_of(arguments)
        wide = with_precision(block, types, "float64")
        require_room(wide, types, spare_bytes)
        with contextlib.suppress(ComputationError):
            _weigh(doubts, prepare(self.reference, wide, types)(arguments))

    def _rerun_nudged(
        self, block: Block, arguments: Sequence[Array], doubts: list["_Doubts"], spare_bytes: int
    ) -> None:
        types = types_of(arguments)
        nudged = Nudged(with_precision(block, types, self.options.precision), types)
        # The noise is drawn in float64 before it takes its own dtype.
        noise_bytes = sum(each.nbytes + 16 * each.size for each in nudged.noise_types)
        require_room(nudged.block, types + nudged.noise_types, spare_bytes - noise_bytes)
        run = prepare(self.reference, nudged.block, types + nudged.noise_types)
        for seed in range(NUDGED_PAIRS):
            before = sum(map(len, doubts))
            for sign in (1, -1):
                with contextlib.suppress(ComputationError):
                    _weigh(doubts, run([*arguments, *nudged.noise(seed, sign)]))
                if all(each.settled for each in doubts):
                    return
            if sum(map(len, doubts)) >= max(_HOPELESS_ELEMENTS, 0.9 * before):
                return


def _weigh(doubts: Sequence["_Doubts"], reruns: Sequence[Array]) -> None:
    for each, rerun in zip(doubts, reruns, strict=True):
        each.weigh(rerun)


class _Output:
    """One output beside the reference's, and the comparison of the two so far."""

    def __init__(
        self, name: str, actual: Array, expected: Array, default_rtol: float, options: RunOptions
    ) -> None:
        self.name, self.actual, self.expected = name, actual, expected
        self.default_rtol = default_rtol
        self.max_mismatches = options.max_mismatches
        self.tolerance = Tolerance.choose(
            expected, options.rtol, options.atol, default_rtol=default_rtol
        )
        self.deserves_reruns = False
        if problem := type_problem(actual, expected):
            self.comparison = Comparison(passed=False, name=name, problem=problem)
            return
        self.compare()
        by_default = options.rtol is None and options.atol is None
        self.deserves_reruns = by_default and default_rtol > 0 and not self.comparison.passed

    def compare(self, excusable: Array | None = None) -> None:
        self.comparison = compare_elements(
            self.actual,
            self.expected,
            self.tolerance,
            max_mismatches=self.max_mismatches,
            name=self.name,
            excusable=excusable,
        )

    def mismatches(self) -> Iterator[Array]:
        """Their flat positions, a piece at a time."""
        actual, expected = self.actual.reshape(-1), self.expected.reshape(-1)
        for window in windows(expected):
            theirs = tile(expected, window)
            wrong = errors_between(tile(actual, window), theirs) > self.tolerance.around(theirs)
            yield np.flatnonzero(wrong) + window[0].start


class _Doubts:
    """The elements of an output that no rerun has explained yet."""

    def __init__(self, output: _Output, options: RunOptions) -> None:
        self._output = output
        # Where a narrower precision was asked for, its overflows are what the caller must hear of.
        self._finite_only = options.precision not in ("native", "float64")
        self._positions = np.concatenate(list(output.mismatches()))
        # The first finite value that the reference gave, and the farthest from it since.
        self._anchors = output.expected.reshape(-1)[self._positions]
        self._own_errors = np.zeros(len(self._positions))

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def settled(self) -> bool:
        return len(self) <= self._output.max_mismatches

    def weigh(self, rerun: Array) -> None:
        actual, again = (each.reshape(-1)[self._positions] for each in (self._output.actual, rerun))
        with np.errstate(all="ignore"):
            finite = np.isfinite(again)
            anchors = np.where(finite & ~np.isfinite(self._anchors), again, self._anchors)
            moved = np.where(finite, errors_between(again, anchors), 0)
            own_errors = np.maximum(self._own_errors, moved)
            allowed = self._output.tolerance.around(anchors) + OWN_ERROR_MULTIPLE * own_errors
            errors = errors_between(actual, anchors)
        remaining = (errors > allowed) | np.isinf(errors)
        if not self._finite_only:
            remaining &= errors_between(actual, again) > 0
        self._positions = self._positions[remaining]
        self._anchors, self._own_errors = anchors[remaining], own_errors[remaining]

    def close(self) -> None:
        excusable = np.ones(self._output.actual.size, bool)
        excusable[self._positions] = False
        self._output.compare(excusable.reshape(self._output.actual.shape))
