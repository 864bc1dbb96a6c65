"""The Prometheus metrics. The only labels that clients choose are users' and programs' names."""

from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_MAX_USERS, _MAX_PAIRS, _OTHER = 256, 1024, "(other)"
_users: set[str] = set()
_pairs: set[tuple[str, str]] = set()
_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"joulewire_{name}", meaning, labels, registry=REGISTRY)


def _gauge(name: str, meaning: str) -> Gauge:
    return Gauge(f"joulewire_{name}", meaning, registry=REGISTRY)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(f"joulewire_{name}", meaning, labels, registry=REGISTRY, buckets=_SECONDS)


REQUESTS = _counter("requests", "Requests answered.", "route", "method", "status")
LATENCY = _histogram("request_seconds", "From a request's headers to its reply's end.", "route")
QUEUE_SECONDS = _histogram("queue_seconds", "Time that runs waited for a worker.")
QUEUE_LENGTH = _gauge("queue_length", "Jobs waiting for a worker.")
WORKERS = _gauge("workers", "Workers that are ready or busy.")
WORKER_RESTARTS = _counter("worker_restarts", "Workers that died or were killed.")
COMPILE_CACHE = _counter("compile_cache", "Runs, by whether their code was ready.", "result")
CHECKS = _counter("xla_checks", "Comparisons of xla with the reference.", "result")
JOULES = _counter("energy_joules", "Energy that users were charged.", "device", "method")
USER_JOULES = _counter("user_joules", "The same, by whose it was.", "user", "program", "method")
METERED_JOULES = _counter("metered_joules", "What the meters counted, idle power too.", "device")
ATTEMPTS = _counter("attempts", "Tasks given to workers, by how they ended.", "task", "ending")
ATTEMPT_JOULES = _counter(
    "attempt_joules", "Energy of those, compiling and checking too.", "task", "ending", "method"
)
RESIDENT_BYTES = _gauge("resident_bytes", "Size of all resident tensors.")


def count_joules(user: str, program: str, device: str, method: str, joules: float) -> None:
    """Only so many users, and pairs of a user and a program, get series of their own."""
    if len(_users) < _MAX_USERS:
        _users.add(user)
    user = user if user in _users else _OTHER
    if len(_pairs) < _MAX_PAIRS:
        _pairs.add((user, program))
    child(USER_JOULES, user, program if (user, program) in _pairs else _OTHER, method).inc(joules)
    child(JOULES, device, method).inc(joules)


@cache  # looking a child up by its labels costs more than counting
def child(metric: Counter | Histogram, *labels: object) -> Any:
    return metric.labels(*labels)
