"""The `joulewire` command. It exits with 0 if all is well, 1 if a check failed, and else 2."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import typer

import joulewire
import joulewire_protocol
import joulewire_tracer
from joulewire._cli import demo, files, programs, teams
from joulewire._cli.display import one_line
from joulewire._local import SERVER_COMMAND
from joulewire_protocol.errors import JoulewireError
from joulewire_protocol.text import escape_unprintable

joulewire._import_public_names()  # a user's function may first name one while it is traced
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_PASS_THROUGH = {"ignore_unknown_options": True}  # so that -1.5 can be an input


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("joulewire"))
        raise typer.Exit


@app.callback()
def _joulewire(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run a NumPy function on another machine; get back the result and the joules that it cost."""


def serve(context: typer.Context) -> None:
    """Start a server."""
    os.execv(sys.executable, SERVER_COMMAND + context.args)  # it owns its flags, --help too


app.command()(demo.demo)
app.command(context_settings=_PASS_THROUGH | {"allow_extra_args": True}, add_help_option=False)(
    serve
)
for _command in (programs.run, programs.profile, programs.register):
    app.command(context_settings=_PASS_THROUGH)(_command)
for _file_command in (files.compare, files.convert, files.inspect):
    app.command()(_file_command)
app.add_typer(teams.users, name="users")
app.command()(teams.jobs)
app.command()(teams.usage)


def main() -> None:
    warnings.formatwarning = partial(_format_warning, warnings.formatwarning)
    try:
        app(prog_name="joulewire")
    except JoulewireError as error:
        lines = map(escape_unprintable, f"error: {error}".split("\n"))
        typer.echo("\n".join(lines), err=True)
        sys.exit(2)
    except Exception as error:
        _print_users_traceback(error)
        sys.exit(2)


def _format_warning(usual: Callable[..., str], message: Any, *details: Any) -> str:
    """Ours have no line of the user's to point at."""
    is_ours = isinstance(message, joulewire.JoulewireWarning)
    return f"warning: {one_line(str(message))}\n" if is_ours else usual(message, *details)


def _print_users_traceback(error: Exception) -> None:
    """The user's own program raised this: our frames around theirs would only hide the line."""
    packages = (joulewire, joulewire_protocol, joulewire_tracer, typer)
    ours = (*(package.__path__[0] for package in packages), contextlib.__file__, "<frozen")
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    if theirs or isinstance(error, SyntaxError):  # which quotes its own line
        report.stack[:] = theirs
    report.print()
