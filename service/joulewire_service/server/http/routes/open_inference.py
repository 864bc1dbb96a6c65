"""The Open Inference Protocol, v2: a thin adapter over the same jobs as the native routes."""

import asyncio
import zlib
from collections.abc import Iterator, Sequence
from importlib.metadata import version as version_of
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

from joulewire_protocol.codecs import Chunks, json
from joulewire_protocol.codecs.oip import outputs
from joulewire_protocol.codecs.oip.requests import DATATYPES, LENGTH_HEADER, InferenceRequest
from joulewire_protocol.errors import MediaTypeError, ProgramNotFoundError, RequestError
from joulewire_service.messages.config import BUILT_INS
from joulewire_service.messages.results import Port
from joulewire_service.messages.tasks import OIP, OipReply
from joulewire_service.server.http import openapi
from joulewire_service.server.http.negotiation import qualities_of
from joulewire_service.server.http.request_reader import Exchange, exchange_of
from joulewire_service.server.http.responses import ChunksResponse
from joulewire_service.server.http.routes import status
from joulewire_service.server.requests import Body, ResolvedProgram, RunRequest
from joulewire_service.server.stores.programs import StoredProgram

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
_SMALL_JSON_BYTES = 32 * 1024  # more than this is parsed by a worker
_WINDOW_BITS = {"gzip": 31, "deflate": 15}


@router.get("", summary="Describe the server")
async def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    extensions += "model_repository", "statistics"
    return {"name": "joulewire", "version": version_of("joulewire"), "extensions": extensions}


@router.get("/health/live", summary="Whether the server answers")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready", summary="Whether it has a worker")
async def ready(request: Request) -> dict[str, bool]:
    await status.ready(request)
    return {"ready": True}


class _Model(NamedTuple):
    name: str
    version: str
    program: ResolvedProgram
    inputs: Sequence[Port] | None  # None for identity, which has as many as it is given
    outputs: Sequence[Port] | None


def versions_of(exchange: Exchange, name: str) -> list[_Model]:
    """In rising order."""
    versions = exchange.service.programs.versions(exchange.context.user, name)
    return [_model(name, stored) for stored in versions]


def _model(name: str, stored: StoredProgram | None) -> _Model:
    program = ResolvedProgram(name, stored)
    if stored is None:
        return _Model(name, "1", program, BUILT_INS[name].inputs, BUILT_INS[name].outputs)
    description = stored.description
    return _Model(
        name, description.version or "1", program, description.inputs, description.outputs
    )


def model_of(request: Request) -> _Model:
    """The version that the path names, or else the highest."""
    models = versions_of(exchange_of(request), request.path_params["name"])
    wanted = request.path_params.get("version", models[-1].version)
    for model in models:
        if model.version == wanted:
            return model
    served = ", ".join(model.version for model in models)
    raise ProgramNotFoundError(f"only version {served} of {models[0].name} is served")


class _Port(NamedTuple):
    """What a program leaves open is the datatype INVALID, or a size of -1."""

    name: str
    datatype: str
    shape: list[int]
    place: int


def _ports(model: _Model, side: str) -> Iterator[_Port]:
    for index, port in enumerate((model.inputs if side == "input" else model.outputs) or ()):
        sizes = (None,) if port.shape is None else port.shape
        shape = [size if isinstance(size, int) else -1 for size in sizes]
        datatype = next((DATATYPES[each] for each in DATATYPES if each == port.dtype), "INVALID")
        first = f"{side}_{index}" if port.name is None else port.name
        for name in (first, *(port.aliases or ())):
            yield _Port(name, datatype, shape, index)


async def model_metadata(request: Request) -> dict[str, Any]:
    return describe(exchange_of(request), model_of(request))


def describe(exchange: Exchange, model: _Model) -> dict[str, Any]:
    versions = [each.version for each in versions_of(exchange, model.name)]
    return {"name": model.name, "versions": versions, "platform": "joulewire"} | {
        f"{side}s": [
            {"name": name, "datatype": datatype, "shape": shape}
            for name, datatype, shape, _ in _ports(model, side)
        ]
        for side in ("input", "output")
    }


async def model_config(request: Request) -> dict[str, Any]:
    model = model_of(request)
    config: dict[str, Any] = {"name": model.name, "platform": "joulewire", "max_batch_size": 0}
    batching = model.program.stored and model.program.stored.batching
    if batching:
        delay = {"max_queue_delay_microseconds": round(batching.delay_seconds * 1e6)}
        config |= {"max_batch_size": batching.max_rows, "dynamic_batching": delay}
    return (
        config
        | {
            side: [  # as in Triton, the dims of a batched model leave out axis 0
                {"name": name, "data_type": f"TYPE_{datatype}", "dims": shape[bool(batching) :]}
                for name, datatype, shape, _ in _ports(model, side)
            ]
            for side in ("input", "output")
        }
    )


async def model_ready(request: Request) -> dict[str, Any]:
    return {"name": model_of(request).name} | await ready(request)


async def infer(request: Request) -> Response:
    """Tensors are JSON, or binary after the JSON. The reply's `parameters` hold the report."""
    exchange, model = exchange_of(request), model_of(request)
    service, context = exchange.service, exchange.context
    context.program = model.name
    encoding, json_bytes = _framing(request)
    buffer = await exchange.read_body()
    if encoding or (json_bytes or len(buffer.data)) > _SMALL_JSON_BYTES:
        buffer, json_bytes = await service.decode_oip_body(context, buffer, encoding, json_bytes)
    asked = InferenceRequest.parse(buffer.data, json_bytes, service.codec_limits)
    names = {port.name: port.place for port in _ports(model, "output")}
    if model.outputs is None:
        names = {f"output_{index}": index for index in range(len(asked.inputs))}
    wanted, options = tuple(outputs.choose(asked, names)), asked.options()
    context.set_timeout(options.timeout)
    types = tuple((given.name, given.datatype, given.shape) for given in asked.inputs)
    body = Body(OIP, buffer, types, json_bytes=json_bytes, shapes=[each[1:] for each in types])
    run = RunRequest(model.program, body, options, OipReply(wanted), offers_onnxruntime=True)
    ran = await service.run(context, run)

    listed, binary = ran.data
    fields: dict[str, Any] = {"model_name": model.name, "model_version": model.version}
    fields |= {"parameters": dict(_flattened(from_json(ran.report)))} | (
        {"id": asked.id} if asked.id else {}
    )
    chunks, headers = json.enclose("outputs", [listed], fields), {}
    media_type = "application/json"
    if any(each.binary for each in wanted):
        headers[LENGTH_HEADER], media_type = str(sum(map(len, chunks))), "application/octet-stream"
        chunks.append(binary)
    accepted = qualities_of(request.headers.get("accept-encoding") or "identity")
    encoding = max(_WINDOW_BITS, key=lambda name: accepted.get(name, 0))
    if accepted.get(encoding, 0) > accepted.get("identity", 0):
        headers["content-encoding"] = encoding
        chunks = await asyncio.to_thread(_compressed, chunks, encoding)
    return ChunksResponse(chunks, media_type, headers)


def _framing(request: Request) -> tuple[str | None, int | None]:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", *_WINDOW_BITS):
        raise MediaTypeError(f"Content-Encoding is {encoding!r:.40}; use gzip, deflate or none")
    length = request.headers.get(LENGTH_HEADER, "0")
    if not (length.isascii() and length.isdecimal() and len(length) < 19):
        raise RequestError(f"Inference-Header-Content-Length is {length!r:.40}, not a size")
    return None if encoding == "identity" else encoding, int(length) or None


def _flattened(part: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Parameters hold only strings, numbers and booleans, so a list's items are numbered."""
    for key, value in part.items():
        if isinstance(value, list | dict):
            items = dict(enumerate(value)) if isinstance(value, list) else value
            yield from _flattened(items, f"{prefix}{key}_")
        elif value is not None:
            yield f"{prefix}{key}", value


def _compressed(chunks: Chunks, encoding: str) -> Chunks:
    compressor = zlib.compressobj(1, wbits=_WINDOW_BITS[encoding])
    return [*map(compressor.compress, chunks), compressor.flush()]


for _route in ("/models/{name}", "/models/{name}/versions/{version}"):
    _path = openapi.path_parameters(_route)
    router.get(_route, summary="Describe a model", openapi_extra=_path)(model_metadata)
    router.get(f"{_route}/config", summary="Its configuration", openapi_extra=_path)(model_config)
    router.get(f"{_route}/ready", summary="Whether it can run", openapi_extra=_path)(model_ready)
    router.post(f"{_route}/infer", summary="Run it", openapi_extra=_path | openapi.INFER)(infer)
