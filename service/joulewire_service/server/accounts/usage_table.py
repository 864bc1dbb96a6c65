"""The table of usage: one row for each day, user, program and device."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple, get_args

from joulewire_protocol.accounts import UsageQuery
from joulewire_protocol.reports import Method

OTHER = "(other)"  # stands for the programs that were rolled up
UNNAMED = "(unnamed)"
TENSORS = "(tensors)"  # stands for a program where the server only stored tensors
METHODS: tuple[Method, ...] = get_args(Method)  # from the strongest
SCHEMA = """
CREATE TABLE IF NOT EXISTS usage (
    day TEXT, user TEXT, program TEXT, device TEXT,
    jobs INTEGER, joules REAL, low_joules REAL, high_joules REAL, weakness INTEGER,
    PRIMARY KEY (day, user, program, device)
) WITHOUT ROWID
"""
_ADD = """
INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    jobs = jobs + excluded.jobs, joules = joules + excluded.joules,
    low_joules = low_joules + excluded.low_joules, high_joules = high_joules + excluded.high_joules,
    weakness = max(weakness, excluded.weakness)
"""
_SUMS = "sum(jobs), sum(joules), sum(low_joules), sum(high_joules), max(weakness)"
# How many rows of a day may name a program: today, for the days of a year and more, and after.
_ROWS_TODAY, _ROWS_RECENT, _ROWS_OLD = 5000, 500, 50
_RECENT = timedelta(400)


class Key(NamedTuple):
    day: str  # as ISO text
    user: str
    program: str
    device: str


@dataclass(slots=True)
class Total:
    jobs: int = 0
    joules: float = 0.0
    low_joules: float = 0.0
    high_joules: float = 0.0
    weakness: int = 0  # the place in `METHODS` of its weakest part

    def add(self, other: "Total") -> None:
        self.jobs += other.jobs
        self.joules += other.joules
        self.low_joules += other.low_joules
        self.high_joules += other.high_joules
        self.weakness = max(self.weakness, other.weakness)


def is_named(program: str) -> bool:
    return not program.startswith(("sha256:", "("))


def add(connection: sqlite3.Connection, totals: Iterable[tuple[Key, Total]]) -> None:
    rows = ((*key, t.jobs, t.joules, t.low_joules, t.high_joules, t.weakness) for key, t in totals)
    connection.executemany(_ADD, rows)


def select(
    connection: sqlite3.Connection,
    query: UsageQuery,
    unwritten: Mapping[Key, Total],
    *,
    user: str,
    others: bool,
) -> dict[str, Total]:
    """The totals of one user, or of all but that one."""
    since, until = str(query.since or date.min), str(query.until or date.max)
    statement = f"""
        SELECT {query.by}, {_SUMS} FROM usage
        WHERE day BETWEEN ? AND ? AND (user != ?) = ? GROUP BY 1
    """
    rows = connection.execute(statement, (since, until, user, others))
    totals = {key: Total(*figures) for key, *figures in rows}
    for key, total in unwritten.items():
        if since <= key.day <= until and (key.user != user) == others:
            totals.setdefault(getattr(key, query.by), Total()).add(total)
    return totals


def roll_up(connection: sqlite3.Connection, today: date) -> None:
    """Merges a crowded day's smallest programs. Totals by user, device and day do not change."""
    counts = "SELECT day, count(*) FROM usage WHERE program != ? GROUP BY day"
    for day, count in connection.execute(counts, [OTHER]).fetchall():
        age = today - date.fromisoformat(day)
        most = _ROWS_OLD if age > _RECENT else _ROWS_RECENT if age.days > 0 else _ROWS_TODAY
        if count > most:
            taken = connection.execute("DELETE FROM usage WHERE day = ? RETURNING *", [day])
            rows = [(Key(*row[:4]), Total(*row[4:])) for row in taken]
            add(connection, _merged(rows, most))


def _merged(rows: list[tuple[Key, Total]], most: int) -> list[tuple[Key, Total]]:
    """Named programs stay before digests. Users take turns to keep their largest."""
    programs: dict[tuple[str, str], list[Total]] = {}
    for key, total in rows:
        if key.program != OTHER:
            programs.setdefault((key.user, key.program), []).append(total)
    turns: Counter[tuple[str, bool]] = Counter()
    places = {}
    for user, program in sorted(programs, key=lambda each: -sum(t.joules for t in programs[each])):
        unnamed = not is_named(program)
        turns[user, unnamed] += 1
        places[user, program] = unnamed, turns[user, unnamed]
    kept = set()
    for each in sorted(places, key=places.__getitem__):
        if (most := most - len(programs[each])) >= 0:
            kept.add(each)
    return [
        (key if (key.user, key.program) in kept else key._replace(program=OTHER), total)
        for key, total in rows
    ]
