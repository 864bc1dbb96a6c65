"""What is recorded of every attempt at a job, however it ended."""

from joulewire_service.messages.results import RunResult
from joulewire_service.messages.tasks import ProfileTask, RunTask
from joulewire_service.pool.interface import Worker
from joulewire_service.server import telemetry
from joulewire_service.server.accounts.accounts import Accounts
from joulewire_service.server.queue_entries import Entry
from joulewire_service.server.run_time_estimates import RunTimes
from joulewire_service.server.shared_jobs import Share


def record_attempt(
    entry: Entry, worker: Worker, share: Share, now: float, accounts: Accounts, run_times: RunTimes
) -> None:
    """Its user's charge, its metrics, and how long such a job takes."""
    (result, _, usage, energy), fraction, _, batch_rows = share
    task, context = entry.job.task, entry.context.of or entry.context
    seconds, abandoned = now - entry.since, entry.answer.done()
    if isinstance(result, RunResult) and result.inspection:
        context.program = result.inspection.description.digest
    device = usage.device if usage else worker.ready.device
    energy = energy or accounts.presumed(device, fraction * seconds)
    jobs = entry.attempts == 1 and isinstance(task, (RunTask, ProfileTask))
    accounts.charge(context, worker.node, device, energy, jobs=jobs, start=entry.since)
    telemetry.record(
        telemetry.UsageRecord(task, result, usage, energy, entry.queue_seconds, abandoned)
    )
    if context.logged:
        telemetry.record_late_attempt(context, result, seconds, abandoned=abandoned)
    if entry.workload and usage and isinstance(result, RunResult):
        run_seconds = usage.run.seconds * (fraction if batch_rows else 1.0)
        run_times.add(
            entry.workload,
            run_seconds,
            max(fraction * (seconds - result.one_off_seconds), run_seconds),
            general=result.exact_work and result.follows_types,
            provisional=result.provisional,
        )
