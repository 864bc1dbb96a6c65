"""A profile as a picture: joules against error."""

import math
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

from joulewire_protocol.errors import RequestError, StorageError, UnsupportedError
from joulewire_protocol.profiles import Profile, Row
from joulewire_protocol.units import format_joules

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"reference": "#d55e00", "xla": "#0072b2"}
_LABEL_SPACING = 0.055  # of the height of the axes


def plot(profile: Profile, path: str | PathLike[str]) -> None:
    """Write the picture in the format that the path's suffix names: .png, .svg, .pdf."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnsupportedError("plotting needs matplotlib: pip install 'joulewire[plot]'") from None
    rows = [row for row in profile.rows if row.joules]
    if not rows:
        raise UnsupportedError("there is nothing to plot: no row of the profile has any joules")

    figure = Figure(figsize=(9, 5), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    zero, beyond = _lay_out_errors(axes, rows, profile.tolerance)
    _lay_out_joules(axes, rows)
    # Rows often coincide, so labels stand in a column of their own, each with a line to its point.
    rows.sort(key=lambda row: row.joules or 0.0)
    for row, height in zip(rows, _label_heights(axes, rows), strict=True):
        best = profile.best is not None and row.name == profile.best.name
        _draw(axes, row, (row.error or zero) if row.error < math.inf else beyond, height, best)
    if profile.tolerance is not None:
        edge = profile.tolerance or zero * 3
        axes.axvspan(edge, axes.get_xlim()[1], color="0.93", zorder=0)
        axes.annotate(
            f" over {profile.tolerance:g}",
            (edge, 0.98),
            xycoords=axes.get_xaxis_transform(),
            va="top",
            color="0.35",
        )
    devices = ", ".join(dict.fromkeys(row.device for row in rows))
    axes.set_title(f"Energy against error on {devices}", loc="left", parse_math=False)
    left_out = [row.name for row in (*profile.rows, *profile.failures) if row not in rows]
    if left_out:
        figure.supxlabel(f"No figure for {', '.join(left_out)}", fontsize="small", color="0.35")
    try:
        figure.savefig(path)
    except ValueError as error:
        raise RequestError(f"cannot plot to {path}: {error}") from None
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _lay_out_errors(
    axes: "Axes", rows: Sequence[Row], tolerance: float | None
) -> tuple[float, float]:
    """Set up a log axis, and return the places on it that stand for zero and for NaN or inf."""
    errors = [row.error for row in rows]
    powers = [math.log10(e) for e in (*errors, tolerance or 0) if 0 < e < math.inf] or [-16, -1]
    low, high = math.floor(max(min(powers), -200)), math.ceil(min(max(powers), 200))
    step = max(math.ceil((high - low) / 6), 1)
    ticks = {10.0**power: f"$10^{{{power}}}$" for power in range(low, high + 1, step)}
    zero, beyond = 10.0 ** (low - step), 10.0 ** (high + step)
    if 0 in errors or tolerance == 0:
        ticks[zero] = "0"
        low -= step
        axes.axvline(zero * 10 ** (step / 2), color="0.6", linestyle=":")
    if not all(map(math.isfinite, errors)):
        ticks[beyond] = "not finite"
        high += step
        axes.axvline(beyond / 10 ** (step / 2), color="0.6", linestyle=":")
    axes.set_xscale("log")
    axes.set_xlim(10 ** (low - step / 2), 10 ** (high + step / 2))
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlabel("largest error against float64, relative to the largest value")
    return zero, beyond


def _lay_out_joules(axes: "Axes", rows: Sequence[Row]) -> None:
    joules = [row.joules or 0.0 for row in rows]
    if max(joules) > 20 * min(joules):
        axes.set_yscale("log")
        axes.set_ylim(min(joules) / 2, max(joules) * 2)
    else:
        axes.set_ylim(0, 1.15 * max((row.joules or 0) + (row.spread_joules or 0) for row in rows))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(lambda value, _: format_joules(value))
    axes.set_ylabel(f"energy per call ({', '.join(dict.fromkeys(row.method for row in rows))})")
    axes.spines[["top", "right"]].set_visible(False)


def _label_heights(axes: "Axes", rows: Sequence[Row]) -> list[float]:
    """For rows in rising order, heights near their points that keep their labels apart."""
    to_axes = axes.transScale + axes.transLimits
    heights: list[float] = []
    for row in rows:
        own = float(to_axes.transform((1.0, row.joules or 0.0))[1])
        heights.append(max(own, heights[-1] + _LABEL_SPACING) if heights else own)
    return [min(h, 1 - _LABEL_SPACING * (len(rows) - i)) for i, h in enumerate(heights)]


def _draw(axes: "Axes", row: Row, position: float, label_height: float, best: bool) -> None:
    colour, joules = _COLOURS[row.executor], row.joules or 0.0
    axes.errorbar(
        position,
        joules,
        yerr=row.spread_joules,
        marker="*" if best else "o",
        markersize=15 if best else 7,
        color=colour,
        alpha=0.75,
        capsize=3,
    )
    axes.annotate(
        f"{row.name}: {format_joules(joules)}" + (" (best)" if best else ""),
        (position, joules),
        xytext=(1.03, label_height),
        textcoords="axes fraction",
        va="center",
        color=colour,
        fontweight="bold" if best else "normal",
        arrowprops={"arrowstyle": "-", "color": colour, "alpha": 0.25, "relpos": (0, 0.5)},
    )
