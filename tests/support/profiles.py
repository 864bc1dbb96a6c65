"""Made-up profiles, for tests of how they are shown."""

from joulewire_protocol.profiles import Failure, Profile, Row


def row(precision, joules, error, executor="xla"):
    return Row(
        executor=executor,
        precision=precision,
        device="card",
        calls=100,
        seconds=0.002,
        joules=joules,
        spread_joules=joules and joules / 50,
        low_joules=joules and joules / 2,
        high_joules=joules and joules * 2,
        gflop_per_joule=joules and 100 / joules,
        method="measured" if joules else "unavailable",
        error=error,
    )


def profile(*rows, tolerance=1e-3):
    return Profile(
        rows=rows,
        best=rows[0] if rows else None,
        tolerance=tolerance,
        idle_watts={"nvml": 71.23},
        failures=[Failure(executor="reference", precision="tf32", code="unsupported", reason="no")],
        notes=["a note"],
    )
