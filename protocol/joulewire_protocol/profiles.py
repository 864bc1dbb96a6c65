"""A profile: what one call of a program costs on each executor at each precision."""

from typing import Annotated

from pydantic import PlainSerializer

from joulewire_protocol.codecs.numbers import spell_number
from joulewire_protocol.options import Precision
from joulewire_protocol.reports import Method, Part
from joulewire_protocol.units import format_joules, format_number, format_seconds

_Error = Annotated[float, PlainSerializer(spell_number, return_type=float | str, when_used="json")]

_HEADINGS = ("", "executor", "precision", "method", "time", "energy", "spread", "GFLOP/J", "error")
_TEXT_COLUMNS = 4


class Candidate(Part):
    executor: str  # an `ExecutorName`, or a newer server's
    precision: Precision

    @property
    def name(self) -> str:
        return f"{self.executor} {self.precision}"


class Row(Candidate):
    """Seconds and joules are per call: the median over batches of back-to-back calls."""

    device: str
    calls: int
    seconds: float
    joules: float | None
    # How far noise may have moved `joules`, at 95%; None if there was time for one batch only.
    spread_joules: float | None
    low_joules: float | None
    high_joules: float | None
    gflop_per_joule: float | None
    method: Method
    error: _Error


class Failure(Candidate):
    code: str
    reason: str


class Profile(Part):
    rows: tuple[Row, ...]
    best: Row | None
    tolerance: float | None
    # By meter; empty where there is only the model.
    idle_watts: dict[str, float]
    failures: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = self._table() if self.rows else []
        lines += [f"failed: {failure.name}: {failure.reason}" for failure in self.failures]
        if self.best is None:
            lines.append("best: none")
        else:
            within = "" if self.tolerance is None else f" with an error within {self.tolerance:g}"
            lines.append(
                f"best: {self.best.name}{within}, {format_joules(self.best.joules)} per call "
                f"({self.best.method})"
            )
        if self.idle_watts:
            powers = (f"{name} {format_number(watts)} W" for name, watts in self.idle_watts.items())
            lines.append("idle power, included above: " + ", ".join(powers))
        return "\n".join(lines + [f"note: {note}" for note in self.notes])

    def _table(self) -> list[str]:
        table = [_HEADINGS, *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return [
            "  ".join(
                cell.ljust(width) if index < _TEXT_COLUMNS else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
            )
            for cells in table
        ]

    def _cells(self, row: Row) -> tuple[str, ...]:
        spread = "-"
        if row.joules and row.spread_joules is not None:
            spread = f"±{row.spread_joules / row.joules:.1%}"
        return (
            "*" if self.best and row.name == self.best.name else "",
            row.executor,
            row.precision,
            row.method,
            format_seconds(row.seconds),
            format_joules(row.joules),
            spread,
            "-" if row.gflop_per_joule is None else format_number(row.gflop_per_joule),
            f"{row.error:.1e}" if row.error else "0",
        )
