"""The commands for a server that a team shares: `users`, `jobs` and `usage`."""

import json
from datetime import UTC
from typing import Annotated

import typer

from joulewire import _accounts, _jobs
from joulewire._cli.display import one_line, show_table
from joulewire._cli.programs import AsJson, Url
from joulewire._client import Client
from joulewire_protocol.accounts import IDLE, Grouping, UsageRow, UserLimits
from joulewire_protocol.errors import RequestError
from joulewire_protocol.jobs import JobInfo
from joulewire_protocol.units import format_bytes, format_joules, format_number

users = typer.Typer(
    help="Add, list and remove a server's users, as its administrator.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(help="Letters, digits, '.', '_' and '-'.")]
_LIMITS = ("queued jobs", "resident bytes", "joules a day")
_NO_LIMIT = "none"


@users.command("add")
def add_user(
    name: Name,
    url: Url = None,
    max_queued_jobs: Annotated[
        str | None, typer.Option(metavar="N", help="Jobs that may wait for a worker.")
    ] = None,
    max_resident_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Tensors and results held, such as 8GiB.")
    ] = None,
    max_joules_per_day: Annotated[
        str | None, typer.Option(metavar="JOULES", help="Energy in one UTC day; a kWh is 3.6e6.")
    ] = None,
) -> None:
    """Add a user, and print their token. Of an existing user, change the limits that are given.

    A limit of `none` lifts it.
    """
    flags = {
        "max_queued_jobs": max_queued_jobs,
        "max_resident_bytes": max_resident_bytes,
        "max_joules_per_day": max_joules_per_day,
    }
    given = {
        k: None if text == _NO_LIMIT else text for k, text in flags.items() if text is not None
    }
    limits = UserLimits.parse(given)
    with Client(url) as client:
        old = client._drive(_accounts.users()).get(name)
        if old and not given:
            raise RequestError(
                f"the user {name} exists; give a limit to change it, or for a new token, remove "
                "the user and add them again"
            )
        limits = UserLimits.parse(old.model_dump() | given) if old else limits
        token = client._drive(_accounts.put_user(name, limits, must_be_new=old is None))
    listed = ", ".join(map(": ".join, zip(_LIMITS, _limit_cells(limits), strict=True)))
    if token is None:
        _advise(f"changed the limits of {name} ({listed}); their token stays as it was")
        return
    typer.echo(one_line(token))
    _advise(f"added {name} ({listed})")
    _advise("The token is shown only this once. Have them set it as JOULEWIRE_TOKEN.")


@users.command("list")
def list_users(url: Url = None) -> None:
    """List the users and their limits."""
    with Client(url) as client:
        found = client._drive(_accounts.users())
    if found:
        show_table(("user", *_LIMITS), [(name, *_limit_cells(found[name])) for name in found])
    else:
        _advise("There are no users yet. Add one with `joulewire users add NAME`.")


@users.command("remove")
def remove_user(name: Name, url: Url = None) -> None:
    """Remove a user. Their token stops working at once."""
    with Client(url) as client:
        client._drive(_accounts.remove_user(name))
    typer.echo(f"removed {name}")


def jobs(
    cancel: Annotated[str | None, typer.Option(metavar="ID", help="Cancel this job.")] = None,
    url: Url = None,
) -> None:
    """List your jobs, or cancel one. The administrator has everyone's."""
    with Client(url) as client:
        if cancel is not None:
            job = client.job(cancel)
            job.cancel()
            has_failed = job._info.status == "failed"
            typer.echo(one_line(f"{job.id} {'had already failed' if has_failed else 'cancelled'}"))
            return
        found = client._drive(_jobs.listing())
    if found:
        headings = "id", "user", "program", "kind", "created (UTC)", "status"
        show_table(headings, list(map(_job_cells, found)))
    else:
        _advise("There are no jobs. Start one with client.submit, or `joulewire run`.")


def usage(
    by: Annotated[Grouping, typer.Option(help="What each row stands for.")] = "user",
    since: Annotated[str | None, typer.Option(metavar="DATE", help="The first UTC day.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last UTC day.")] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = None,
) -> None:
    """Show the jobs and joules that you have used. The administrator sees everyone's."""
    if as_json and as_csv:
        raise RequestError("give --json or --csv, not both")
    query = _accounts.usage_query(by, since, until)
    with Client(url) as client:
        if as_csv:
            for line in client._drive(_accounts.usage_csv(query)).splitlines():
                typer.echo(one_line(line))
            return
        rows = client._drive(_accounts.usage(query))
    if as_json:
        typer.echo(json.dumps({"rows": [row.model_dump(exclude_unset=True) for row in rows]}))
    elif rows:
        _show_usage(by, rows)
    elif since or until:
        _advise("Nothing was used on these days. Widen --since and --until, which are UTC days.")
    else:
        _advise("Nothing has been used yet. Run a program, as with `joulewire run`, and ask again.")


def _show_usage(by: str, rows: list[UsageRow]) -> None:
    extras = {"grams_co2": "g CO2", "cost": "cost"}
    shown = [name for name in extras if any(getattr(row, name) is not None for row in rows)]
    table = [
        (
            _jobs.short_name(row.key),
            f"{row.jobs:,}",
            *map(format_joules, (row.joules, row.low_joules, row.high_joules)),
            row.method,
            *(_number(getattr(row, name)) for name in shown),
        )
        for row in rows
    ]
    show_table(
        (by, "jobs", "energy", "low", "high", "method", *map(extras.__getitem__, shown)), table
    )
    if rows[-1].key == IDLE:
        _advise(f"{IDLE} is metered energy that no job was charged for.")


def _number(value: float | None) -> str:
    return "unknown" if value is None else format_number(value)


def _limit_cells(limits: UserLimits) -> tuple[str, str, str]:
    count, size = limits.max_queued_jobs, limits.max_resident_bytes
    joules = limits.max_joules_per_day
    return (
        "no limit" if count is None else str(count),
        "no limit" if size is None else format_bytes(size),
        "no limit" if joules is None else format_joules(joules),
    )


def _job_cells(job: JobInfo) -> tuple[str, ...]:
    created = f"{job.created.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
    status = (
        f"{job.status}: {job.error.code}" if job.error and job.status == "failed" else job.status
    )
    return job.id, job.user, _jobs.short_name(job.program), job.kind, created, status


def _advise(text: str) -> None:
    typer.echo(text, err=True)
