"""The reply to a run or a put: its outputs or their ids, and its report, in one codec."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json, to_json

from joulewire_protocol.codecs import BY_NAME, REPORT_HEADER, Codec, Resident, bundle
from joulewire_protocol.codecs.layout import Layout
from joulewire_protocol.errors import UnsupportedError
from joulewire_service.messages.results import TensorInfo
from joulewire_service.server.http.negotiation import reply_codec
from joulewire_service.server.http.request_reader import Exchange
from joulewire_service.server.http.responses import ChunksResponse
from joulewire_service.server.requests import ReplyForm, RunResponse

_JSON, _BUNDLE = BY_NAME["json"], BY_NAME["bundle"]
_MAX_REPORT_HEADER_BYTES = 2047


def codec_for_reply(exchange: Exchange, sent: Codec, *, keep: bool) -> Codec:
    default = _JSON if keep and not sent.has_fields else sent
    codec = reply_codec(exchange.header(b"accept"), default)
    if keep and not codec.has_fields:
        raise UnsupportedError(f"{codec.name} cannot hold a resident tensor's id; accept JSON")
    return codec


def resident_entry(tensor: TensorInfo) -> dict[str, Any]:
    return Resident(tensor.id, tensor.dtype, tensor.shape).document()


def reply_in(response: RunResponse, form: ReplyForm) -> ChunksResponse:
    if form.kept:
        return kept_reply(response, form.codec, form.names)
    return run_reply(response, form.codec)


def kept_reply(response: RunResponse, codec: Codec, names: Sequence[str] = ()) -> ChunksResponse:
    entries = list(map(resident_entry, response.kept))
    region: list[memoryview] = []
    if returned := response.returned:
        types = [response.kept[index].type for index in returned]
        end, slots = 0, bundle.compose([(each, Layout.row_major(each.shape)) for each in types])
        for (index, data), slot in zip(returned.items(), slots, strict=True):
            entries[index] = slot.document()
            region += memoryview(bytes(slot.offset - end)), data
            end = slot.end
    for entry, name in zip(entries, names, strict=False):
        entry["name"] = name
    listed = to_json(entries)
    if codec is _BUNDLE:
        return run_reply(
            response._replace(data=[part for part in region if part.nbytes], slots=listed), codec
        )
    return run_reply(response._replace(data=[memoryview(listed)]), codec)


def run_reply(response: RunResponse, codec: Codec) -> ChunksResponse:
    report, data, slots = response[:3]
    if slots is not None:
        header = bundle.frame_header(b'{"tensors":%b,"report":%b}' % (slots, report))
        return ChunksResponse([header, *data], codec.media_type)
    if codec is _JSON:
        return ChunksResponse([b'{"outputs":', *data, b',"report":%b}' % report], codec.media_type)
    return ChunksResponse(data, codec.media_type, {REPORT_HEADER: _brief(from_json(report))})


def _brief(report: dict[str, Any]) -> str:
    """The report without its lists, in ASCII, and short enough for any proxy."""
    brief = _without_lists(report)
    text = json.dumps(brief, separators=(",", ":"))
    if len(text) > _MAX_REPORT_HEADER_BYTES:  # a user's source line is in it
        brief["verification"] = brief["verification"] and {
            "passed": brief["verification"]["passed"]
        }
        brief["fallback"] = brief["fallback"] and brief["fallback"][:60]
        text = json.dumps(brief, separators=(",", ":"))
    return text


def _without_lists(part: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_lists(value) if isinstance(value, dict) else value
        for key, value in part.items()
        if not isinstance(value, list)
    }
