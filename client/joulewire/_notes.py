"""What the SDK tells the caller about a run that worked, but not as the caller would think."""

from collections.abc import Callable
from typing import Protocol

from joulewire._http.messages import Steps
from joulewire_protocol.reports import BY_CHOICE, Report
from joulewire_protocol.units import format_seconds
from joulewire_protocol.warnings import warn
from joulewire_tracer.numpy.capture.tracing import MUCH_CLIENT_SECONDS

_FEW_SEGMENTS = 20
_WORTH_A_BREAK_SECONDS = 0.002
_BY_CHOICE = b'"fallback":"' + BY_CHOICE.encode()


class Tracing(Protocol):
    """What the client knows of a call: its `Invocation`, or a submitted job's `Memo`."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def client_seconds(self) -> float: ...


def needs_notes(report: Report | bytes, tracing: Tracing) -> bool:
    """False for nearly all runs, whose reports are then left unparsed."""
    if tracing.notes or tracing.client_seconds >= MUCH_CLIENT_SECONDS:
        return True
    if isinstance(report, bytes):
        return b'"failed"' in report or (b'"fallback":"' in report and _BY_CHOICE not in report)
    return report.checked == "failed" or _fell_back(report)


def noted(
    report: Report | bytes,
    tracing: Tracing,
    accelerator_of: Callable[[str], Steps[str | None]],
) -> Steps[Report]:
    """Warns, and gives the report with its notes."""
    report = Report.model_validate_json(report) if isinstance(report, bytes) else report
    notes, client_seconds = [*tracing.notes, *report.notes], tracing.client_seconds
    if report.segments > max(_FEW_SEGMENTS, report.timing.run_seconds / _WORTH_A_BREAK_SECONDS):
        warn(
            "many_segments",
            "this call's graph broke so often that requests took longer than computing; the "
            "report's notes name the lines, and why",
        )
    if report.checked == "failed":
        warn("check_failed", _failed_check(report))
    if _fell_back(report) and (accelerator := (yield from accelerator_of(report.node))):
        notes.append(f"this ran on the CPU, and not on the {accelerator}: {report.fallback}")
        if report.checked != "failed":
            warn("cpu_fallback", notes[-1])
    if client_seconds >= max(MUCH_CLIENT_SECONDS, report.timing.run_seconds / 2):
        notes.append(
            f"the client computed for {format_seconds(client_seconds)}, which the time and energy "
            "here leave out"
        )
        # The text has no figure, so that Python shows it once for each line.
        warn(
            "client_work",
            "much of this call's work was done in the client, and its report leaves that out; the "
            "server gets NumPy's operations on the arguments and on large arrays, so pass the "
            "data as array arguments",
        )
    return report.model_copy(update={"notes": tuple(dict.fromkeys(notes))})


def _fell_back(report: Report) -> bool:
    """A call in segments joins their reasons."""
    reasons = report.fallback.split("; ") if report.fallback else ()
    return not all(each.startswith(BY_CHOICE) for each in reasons)


def _failed_check(report: Report) -> str:
    if report.executor == "reference":
        return f"the reference executor gave this result, since {report.fallback}"
    return (
        "this result may be wrong: xla has disagreed with the reference on this program. "
        "Use the executor auto or reference, or verify the run to find where they diverge"
    )
