"""What every benchmark shares: taking turns, and the rows of the result."""

import time
from statistics import geometric_mean, median
from typing import NamedTuple

MIB = 2**20


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    goals: list["Goal"]
    headlines: tuple[tuple[str, str], ...] = ()  # the README's rows

    def markdown(self):
        return f"### {self.title}\n\n{self.grid()}"

    def grid(self):
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Goal(NamedTuple):
    """A ratio between two things measured in one run, and the bound that it should keep."""

    what: str
    ratio: float
    at_most: float | None = None
    at_least: float | None = None

    def cells(self):
        if self.at_most is not None:
            bound, met = f"at most {self.at_most:g}", self.ratio <= self.at_most
        else:
            bound, met = f"at least {self.at_least:g}", self.ratio >= self.at_least
        return [self.what, f"{self.ratio:.2f}", bound, "met" if met else "**missed**"]


def in_turns(contenders, rounds):
    """Median seconds of each. They take turns, so that the machine's drift hits all alike.

    A contender gives the seconds of the calls of one turn. Its first turn is a warm-up.
    """
    samples = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, contender in contenders.items():
            seconds = contender()
            samples[name] += seconds if turn else []
    return {name: median(seconds) for name, seconds in samples.items()}


def timed(function, check, calls=1, pause_seconds=0.0):
    """A contender that calls `function`, and checks each result off the clock."""

    def turn():
        time.sleep(pause_seconds)
        seconds = []
        for _ in range(calls):
            start = time.perf_counter()
            result = function()
            seconds.append(time.perf_counter() - start)
            check(result)
            del result
        return seconds

    return turn


def spread_of(speedups):
    return (
        f"{geometric_mean(speedups):.3g}x the speed of local NumPy (geometric mean), "
        f"from {min(speedups):.2g}x to {max(speedups):.2g}x"
    )


def milliseconds(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"
