"""`x + 1` on float32, array in to array out: latency, throughput and memory."""

import platform
import threading
import time
from functools import partial

import numpy as np
import psutil

from benchmarks.contenders.ours import add_one
from benchmarks.measuring import MIB, Goal, Table, in_turns, milliseconds
from benchmarks.processes import running

# Bytes, calls in a turn, and turns.
SIZES = {"64 B": (64, 200, 11), "1 MiB": (MIB, 30, 11), "64 MiB": (64 * MIB, 2, 7)}
EXECUTORS = ("xla", "reference")
RAW, FLIGHT, TRITON = "raw socket", "Arrow Flight, per call", "Triton, HTTP binary"
HAS_TRITON = platform.system() == "Linux"


def latency():
    with running("raw", "ours", "flight", "plain", *["triton"] * HAS_TRITON) as contenders:
        raw, ours, flight, plain, *triton = contenders
        drivers = {RAW: raw.driver()}
        for form in ("program", "function"):
            for executor in EXECUTORS:
                drivers[f"joulewire, {form} on {executor}"] = ours.driver(f"{form}_on_{executor}")
        peers = {FLIGHT: flight.driver(), "Arrow Flight, one open stream": flight.driver("stream")}
        if triton:
            peers[TRITON] = triton[0].driver()
        peers["plain FastAPI + httpx"] = plain.driver()
        drivers |= peers
        times = {
            label: in_turns(
                {name: partial(each.measure, size // 4, calls) for name, each in drivers.items()},
                rounds,
            )
            for label, (size, calls, rounds) in SIZES.items()
        }
    small, medium, large = times.values()
    goals = []
    for executor in EXECUTORS:
        program, function = (f"joulewire, {form} on {executor}" for form in ("program", "function"))
        slower = max(large[program], large[function])
        best_peer = min(medium[name] for name in peers)
        goals += [
            Goal(f"64 MiB on {executor} / raw socket", slower / large[RAW], at_most=1.5),
            Goal(f"Flight / 64 MiB on {executor}", large[FLIGHT] / slower, at_least=3),
            *(
                Goal(f"1 MiB {form} on {executor} / {other}", medium[ours] / seconds, most)
                for form, ours in (("program", program), ("function", function))
                for other, seconds, most in (
                    ("raw socket", medium[RAW], 3),
                    ("fastest peer", best_peer, 1),
                )
            ),
            Goal(
                f"64 B program on {executor} / Flight per call",
                small[program] / small[FLIGHT],
                1.25,
            ),
        ]
    rows = [
        [name, *(f"{milliseconds(t[name])} ({t[name] / t[RAW]:.1f})" for t in times.values())]
        for name in drivers
    ]
    title = "Round trip of `x + 1`: median ms, and as a multiple of the raw socket"
    return Table(title, ["", *SIZES], rows, goals)


def together(drivers, calls):
    """Seconds for each of the clients to make that many small calls, all at once."""
    start = time.perf_counter()
    for driver in drivers:
        driver.start(16, calls)
    for driver in drivers:
        driver.finish()
    return [time.perf_counter() - start]


def throughput():
    clients, calls = 8, 250
    with running("ours", "plain") as (ours, plain):
        groups = {
            "joulewire": [ours.driver("program_on_xla") for _ in range(clients)],
            "plain FastAPI + httpx": [plain.driver() for _ in range(clients)],
        }
        times = in_turns({name: partial(together, each, calls) for name, each in groups.items()}, 5)
    ours_seconds, plain_seconds = times.values()
    rows = [[name, f"{clients * calls / seconds:.0f}"] for name, seconds in times.items()]
    goal = Goal(
        "requests a second, 8 clients / plain FastAPI", plain_seconds / ours_seconds, at_least=2
    )
    return Table("64 B from 8 client processes", ["", "requests a second"], rows, [goal])


def _pss_bytes(processes):
    return sum(process.memory_full_info().pss for process in processes)


def _peak_growth(groups, work):
    before = peaks = list(map(_pss_bytes, groups))
    thread = threading.Thread(target=work)
    thread.start()
    running = True
    while running:
        running = thread.is_alive()
        peaks = list(map(max, peaks, map(_pss_bytes, groups)))
    return [peak - start for peak, start in zip(peaks, before, strict=True)]


def memory():
    rows, goals = [], []
    for size, most in ((64 * MIB, 4), (512 * MIB, 3.2)):
        for executor in EXECUTORS:
            with running("ours") as (ours,), ours.sdk() as client:
                client.run(add_one, np.ones(1, np.float32), executor=executor)
                x, results = np.arange(size // 4, dtype=np.float32), []

                def work(client=client, executor=executor, x=x, results=results):
                    for _ in range(3):
                        results.clear()
                        results.append(client.run(add_one, x, executor=executor).value)

                server = psutil.Process(ours.server.pid)
                growth = _peak_growth([[server, *server.children()], [psutil.Process()]], work)
                np.testing.assert_array_equal(results.pop(), x + 1)
            label = f"{size // MIB} MiB on {executor}"
            rows.append([label, *(f"{grown / size:.2f}" for grown in growth)])
            goals.append(Goal(f"server and workers' growth / {label}", growth[0] / size, most))
            if most < 4:
                goals.append(Goal(f"client's growth / {label}", growth[1] / size, 1.1))
    title = "Peak growth of memory (PSS) over three calls, as a multiple of the input"
    return Table(title, ["", "server and workers", "client"], rows, goals)
