"""Quantities as people read them: three significant digits and a prefix that suits the size."""

import math

_BELOW_ONE = ("n", "µ", "m", "")
_ABOVE_ONE = ("k", "M", "G", "T", "P")


def format_seconds(seconds: float) -> str:
    return _scaled(seconds, "s", _BELOW_ONE, smallest=1e-9)


def format_joules(joules: float | None) -> str:
    if joules is None:
        return "unknown"
    return _scaled(joules, "J", _BELOW_ONE + _ABOVE_ONE, smallest=1e-9)


def format_bytes(count: int) -> str:
    return _scaled(count, "B", ("", "Ki", "Mi", "Gi", "Ti", "Pi"), step=1024)


def format_flops(count: int) -> str:
    return _scaled(count, "FLOP", ("", *_ABOVE_ONE))


def format_number(value: float) -> str:
    """Three significant digits, but every digit of a large value rather than an exponent."""
    return f"{value:.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def _scaled(
    value: float, unit: str, prefixes: tuple[str, ...], *, smallest: float = 1, step: int = 1000
) -> str:
    if not value or not math.isfinite(value):
        return f"{value:g} {unit}"
    value /= smallest
    index = 0
    while abs(value) >= step - 0.5 and index < len(prefixes) - 1:
        value /= step
        index += 1
    return f"{format_number(value)} {prefixes[index]}{unit}"
