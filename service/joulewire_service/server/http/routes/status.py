"""The routes that say how the server is."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from joulewire_protocol.errors import BusyError
from joulewire_service.server import metrics, telemetry
from joulewire_service.server.http.request_reader import exchange_of

router = APIRouter()


@cache
def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("joulewire", "numpy", "scipy", "jax")}
    return packages | {"python": platform.python_version()}


@router.get("/v1/info", summary="Versions, workers, devices, meters and limits")
async def info(request: Request) -> dict[str, Any]:
    service = exchange_of(request).service
    workers = service.scheduler.workers
    devices = {(worker.node, worker.ready.device): worker.ready for worker in workers}
    # A private server's workers find a problem one by one, as each imports JAX.
    devices |= {(w.node, w.ready.device): w.ready for w in workers if w.ready.xla_problem}
    meters = {worker.node: worker.meters() for worker in workers}
    return {
        "versions": _versions(),
        "workers": [
            {
                "node": each.node,
                "pid": each.pid,
                "device": each.ready.device.name,
                "busy": service.scheduler.busy_since(each) is not None,
            }
            for each in workers
        ],
        "devices": [
            {
                "node": node,
                **device._asdict(),
                "precisions": ready.precisions,
                "xla_problem": ready.xla_problem,
            }
            for (node, device), ready in devices.items()
        ],
        "meters": [{"node": node, **asdict(each)} for node in meters for each in meters[node]],
        "limits": service.settings.limits(),
        "load": {
            "queue_length": service.scheduler.queue_length,
            "inflight_bytes": service.budget.held_bytes,
            "resident_tensors": len(service.tensors),
            "resident_bytes": service.tensors.total_bytes,
            "profiles": [asdict(each.progress) for each in workers if each.progress],
        },
    }


@router.get("/metrics", summary="Prometheus metrics", response_class=Response)
async def get_metrics(request: Request) -> Response:
    exchange = exchange_of(request)
    exchange.context.user.require_admin("read the metrics")
    exchange.service.accounts.collect()
    telemetry.flush()
    return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live", summary="Whether the server answers")
async def live() -> dict[str, str]:
    return {"status": "live"}


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready", summary="Whether it has a worker")
async def ready(request: Request) -> dict[str, str]:
    scheduler = exchange_of(request).service.scheduler
    if not scheduler.workers:
        raise BusyError(scheduler.outage or "no worker is ready; try again")
    return {"status": "ready"}
