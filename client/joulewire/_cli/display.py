"""How the commands print what they got."""

import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import typer
from pydantic_core import to_json

from joulewire._client import Client
from joulewire._resident import ResidentTensor
from joulewire_protocol.codecs import Message, json
from joulewire_protocol.errors import JoulewireError
from joulewire_protocol.reports import Report
from joulewire_protocol.tensors import TensorType
from joulewire_protocol.text import escape_unprintable

_POLL_SECONDS = 0.5


def show(
    report: Report,
    outputs: Mapping[str, Any],
    *,
    as_json: bool,
    with_data: bool,
    title: str | None = None,
) -> None:
    with_data = with_data and not any(isinstance(t, ResidentTensor) for t in outputs.values())
    if as_json:
        tensors = (
            json.encode_tensors(Message(list(outputs.values()), list(outputs)))
            if with_data
            else [to_json([_described(name, tensor) for name, tensor in outputs.items()])]
        )
        fields = {"report": report.model_dump(mode="json")} | ({"name": title} if title else {})
        typer.echo(b"".join(json.enclose("outputs", tensors, fields)))
        return
    if title:
        typer.echo(f"== {as_text(title)}")
    for name, tensor in outputs.items():
        kept = f", kept as {tensor.id}" if isinstance(tensor, ResidentTensor) else ""
        typer.echo(f"{as_text(name)}: {TensorType(tensor.dtype, tensor.shape)}{kept}")
        if with_data:
            typer.echo(np.array2string(tensor, threshold=100))
    typer.echo(report)


def as_text(name: str) -> str:
    """A name from a file, which must neither steer the terminal nor hide its spaces."""
    return name if name and name.isprintable() and name == name.strip() else repr(name)


def one_line(text: str) -> str:
    return escape_unprintable(re.sub(r"\s*\n\s*", " ", text))


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [[one_line(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        typer.echo("  ".join(map(str.ljust, cells, widths)).rstrip())


def _described(name: str, tensor: Any) -> dict[str, Any]:
    kept = {"id": tensor.id} if isinstance(tensor, ResidentTensor) else {}
    return {"name": name, "dtype": str(tensor.dtype), "shape": tensor.shape} | kept


@contextmanager
def showing_progress(client: Client) -> Iterator[None]:
    """Follow a profile on standard error: a bar on a terminal, and else a line for each row."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    terminal = sys.stderr.isatty()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not terminal)
    task = bar.add_task("waiting for the device", total=None)
    finished = threading.Event()

    def follow() -> None:
        shown = None
        with suppress(JoulewireError):  # the profile itself will say what went wrong
            while not finished.wait(_POLL_SECONDS):
                for state in client.info()["load"]["profiles"][:1]:
                    done, total, step = state["done"], state["total"], state["step"]
                    bar.update(task, completed=done, total=total, description=step)
                    if not terminal and shown != (shown := done):
                        typer.echo(f"[{done}/{total}] {step}", err=True)

    follower = threading.Thread(target=follow)
    with bar:
        follower.start()
        try:
            yield
        finally:
            finished.set()
            follower.join()
