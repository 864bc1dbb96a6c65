"""`make bench` runs every benchmark and rewrites the docs; `ARGS="NAME ..."` only prints some."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import accounts, card, compute, growth, loops, models, overload, torch_models, wire
from benchmarks.measuring import Table
from benchmarks.processes import ROOT

BENCHMARKS = [
    *(loops.loops, compute.ten_kernels, wire.latency, wire.mapping, wire.throughput, wire.memory),
    *(growth.starting, growth.first_result, compute.contraction, card.large_matmul),
    *(models.minilm, models.sentences, models.batching),
    *(torch_models.distilgpt2, torch_models.resnet18),
    *(loops.loop_growth, loops.breaks, growth.tenfold, overload.overload, accounts.accounts),
]
PAGE, PLOT, README = ROOT / "docs/benchmarks.md", ROOT / "docs/wire.png", ROOT / "README.md"
START, END = "<!-- make bench writes these figures -->", "<!-- end of figures -->"


def hardware():
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "jax", "onnxruntime"))
    return (
        f"{os.cpu_count()} vCPUs of {named[1] if named else platform.machine()}, shared by clients "
        f"and servers; {platform.system()}, Python {platform.python_version()}, {packages}."
    )


def plot(table):
    from matplotlib.figure import Figure

    figure = Figure((11, 3.8), layout="constrained")
    names = [row[0] for row in table.rows]
    colours = ["#d95f02" if name.startswith("joulewire") else "#9aa5b1" for name in names]
    for column, axes in enumerate(figure.subplots(1, 3, sharey=True), 1):
        bars = axes.barh(
            names, [float(row[column].split()[0]) for row in table.rows], color=colours
        )
        axes.bar_label(bars, fmt="%g", padding=3)
        axes.set(title=f"x + 1 on {table.headings[column]}", xlabel="round trip, ms")
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(PLOT, dpi=110)


def write(path, figures):
    head, _, rest = path.read_text().partition(START)
    path.write_text(f"{head}{START}\n\n{figures}\n\n{END}{rest.partition(END)[2]}")


def main(names):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported
    known = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    if set(names) - set(known):
        sys.exit(f"the benchmarks are {', '.join(known)}")
    print(hardware())
    tables = {}
    for name in names or known:
        if table := known[name]():
            tables[name] = table
            print(f"\n{table.markdown()}", flush=True)
    rows = [goal.cells() for table in tables.values() for goal in table.goals]
    goals = Table("Against our goals", ["ratio", "found", "goal", ""], rows, [])
    print(f"\n{goals.markdown()}")
    if not names:
        write(PAGE, "\n\n".join([hardware(), *(table.markdown() for table in tables.values())]))
        headlines = [row for table in tables.values() for row in table.headlines]
        write(
            README, Table("", ["work, with the wire included", "joulewire"], headlines, []).grid()
        )
        plot(tables["latency"])


main(sys.argv[1:])
