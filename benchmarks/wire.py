"""`x + 1` on float32, array in to array out: latency, throughput and memory."""

import platform
import threading
import time
from functools import partial
from statistics import mean

import numpy as np
import psutil

from benchmarks.contenders.ours import add_one
from benchmarks.measuring import MIB, Goal, Table, in_turns, milliseconds
from benchmarks.processes import running

# Bytes, calls in a turn, and turns.
SIZES = {"64 B": (64, 200, 11), "1 MiB": (MIB, 30, 11), "64 MiB": (64 * MIB, 2, 7)}
RAW, FLIGHT, STREAM = "raw socket", "Arrow Flight, per call", "Arrow Flight, one open stream"
TRITON, PLAIN = "Triton, HTTP binary", "plain FastAPI + httpx"
FUNCTION, PROGRAM, RELEASE = "joulewire, function", "joulewire, program", "first release, function"
HAS_TRITON = platform.system() == "Linux"
_ITEMS = 2000


def latency():
    modules = "raw", "ours", "released", "flight", "plain", *["triton"] * HAS_TRITON
    with running(*modules) as (raw, ours, released, flight, plain, *triton):
        peers = {FLIGHT: flight.driver(), STREAM: flight.driver("stream")}
        if triton:
            peers[TRITON] = triton[0].driver()
        peers[PLAIN] = plain.driver()
        drivers = {
            RAW: raw.driver(),
            FUNCTION: ours.driver("function"),
            PROGRAM: ours.driver("program"),
            "joulewire, function on xla": ours.driver("function_on_xla"),
            RELEASE: released.driver("function"),
            "first release, program": released.driver("program"),
        } | peers
        times = {
            label: in_turns(
                {name: partial(each.measure, size // 4, calls) for name, each in drivers.items()},
                rounds,
            )
            for label, (size, calls, rounds) in SIZES.items()
        }
    small, medium, large = times.values()
    goals = [
        Goal("64 B, a function / its program", small[FUNCTION] / small[PROGRAM], 1.15),
        Goal("1 MiB, a function / its program", medium[FUNCTION] / medium[PROGRAM], 1.15),
        *(
            Goal(f"64 B / {name}", small[FUNCTION] / small[name], most)
            for name, most in {TRITON: 1, FLIGHT: 1, STREAM: 1.5}.items()
            if name in peers
        ),
        Goal("1 MiB / the fastest peer", medium[FUNCTION] / min(map(medium.get, peers)), 1),
        Goal("64 MiB / the raw socket", large[FUNCTION] / large[RAW], 1.5),
        Goal("Flight / 64 MiB", large[FLIGHT] / large[FUNCTION], at_least=3),
        Goal("64 MiB / the release", large[FUNCTION] / large[RELEASE], 1),
    ]
    rows = [
        [name, *(f"{milliseconds(t[name])} ({t[name] / t[RAW]:.1f})" for t in times.values())]
        for name in drivers
    ]
    others = [
        f"{name.partition(',')[0]} {small[name] * 1e3:.2f}"
        for name in (FLIGHT, TRITON)
        if name in peers
    ]
    headlines = (
        ("`x + 1` on 64 B, there and back", f"{small[FUNCTION] * 1e3:.2f} ms; {', '.join(others)}"),
        (
            "the same on 64 MiB",
            f"{large[FUNCTION] / large[RAW]:.1f}x the time of a raw socket; "
            f"Arrow Flight {large[FLIGHT] / large[RAW]:.1f}x",
        ),
    )
    title = "Round trip of `x + 1`: median ms, and as a multiple of the raw socket"
    return Table(title, ["", *SIZES], rows, goals, headlines)


def mapping():
    def each_item(driver):
        return lambda: [seconds / _ITEMS for seconds in driver.measure(16 * _ITEMS, 1)]

    def each_call(driver):
        return lambda: [mean(driver.measure(16, _ITEMS))]

    with running("ours", "released", "flight") as (ours, released, flight):
        contenders = {
            "joulewire": each_item(ours.driver("mapping")),
            "first release": each_item(released.driver("mapping")),
            STREAM: each_call(flight.driver("stream")),
        }
        times = in_turns(contenders, 7)
    now, before, stream = times.values()
    goals = [
        Goal("`map`, the release's time / ours", before / now, at_least=3),
        Goal("`map`'s item / a call on Flight's open stream", now / stream, 1),
    ]
    rows = [[name, milliseconds(seconds)] for name, seconds in times.items()]
    return Table(
        f"`map` of a function over {_ITEMS:,} items of 64 B", ["", "ms an item"], rows, goals
    )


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
    with running("ours", "released", "plain") as (ours, released, plain):
        groups = {
            "joulewire": [ours.driver("function") for _ in range(clients)],
            "first release": [released.driver("function") for _ in range(clients)],
            PLAIN: [plain.driver() for _ in range(clients)],
        }
        times = in_turns({name: partial(together, each, calls) for name, each in groups.items()}, 5)
    ours_seconds, _, plain_seconds = times.values()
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


def _growth(module, executor, size):
    """Of the server with its workers, and of the client, which is always today's SDK."""
    with running(module) as (contender,), contender.sdk() as client:
        client.run(add_one, np.ones(1, np.float32), executor="xla")
        x, results = np.arange(size // 4, dtype=np.float32), []

        def work():
            for _ in range(3):
                results.clear()
                results.append(client.run(add_one, x, executor=executor).value)

        server = psutil.Process(contender.server.pid)
        growth = _peak_growth([[server, *server.children()], [psutil.Process()]], work)
        np.testing.assert_array_equal(results.pop(), x + 1)
    return [grown / size for grown in growth]


def memory():
    rows, goals = [], []
    for size, executor in ((64, "auto"), (512, "xla"), (512, "reference")):
        server, client = _growth("ours", executor, size * MIB)
        before, _ = _growth("released", executor, size * MIB)
        label = f"{size} MiB, executor `{executor}`"
        rows.append([label, *(f"{each:.2f}" for each in (client, server, before))])
        goals.append(
            Goal(f"the server's growth / the release's, {label}", round(server / before, 2), 1)
        )
        goals.append(Goal(f"the client's growth / {label}", client, 1.1))
    title = "Peak growth of memory (PSS) over three calls, as a multiple of the input"
    return Table(title, ["", "client", "server and workers", "the first release's"], rows, goals)
