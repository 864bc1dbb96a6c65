"""The OpenAPI description of the routes that read their own bodies."""

from typing import Any

from pydantic.json_schema import models_json_schema

from joulewire_protocol.accounts import UsageQuery, UserLimits
from joulewire_protocol.codecs import BY_NAME
from joulewire_protocol.codecs.oip.requests import InferenceRequest
from joulewire_protocol.graph import Graph
from joulewire_protocol.options import JobOptions, Options, ProfileOptions, RunOptions
from joulewire_protocol.profiles import Profile
from joulewire_protocol.reports import Report
from joulewire_protocol.tensors import DTYPES
from joulewire_service.server.http.middleware import OPEN_PATHS
from joulewire_service.server.http.responses import PROBLEM_MEDIA_TYPE

Schema = dict[str, Any]
ONNX_MEDIA_TYPES = ("application/vnd.onnx", "application/octet-stream")
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_TEXT = {"type": "string"}
_MATRICES = {"inputs": [[[1, 2], [3, 4]], [[5], [6]]]}
_DOUBLE = {
    "version": 1,
    "inputs": [{"name": "x"}],
    "nodes": [{"op": "add", "inputs": [0, 0]}],
    "outputs": [1],
}


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "required": required, "properties": properties}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _content(document: Schema, example: Any = None, *, fields_only: bool = False) -> Schema:
    content: Schema = {"application/json": {"schema": document}}
    if example is not None:
        content["application/json"]["example"] = example
    for codec in BY_NAME.values():
        if codec.has_fields or not fields_only:
            content.setdefault(codec.media_type, _BINARY)
    return content


def _body(example: Any, *, fields_only: bool = False) -> Schema:
    document = _object([], inputs=_list(_named("Tensor")), graph=_named("Graph"))
    content = _content(document, example, fields_only=fields_only)
    return {"requestBody": {"required": True, "content": content}}


def _outputs(description: str, *, fields_only: bool = False) -> Schema:
    document = _object(["outputs"], outputs=_list(_named("Tensor")), report=_named("Report"))
    content = _content(document, fields_only=fields_only)
    return {"responses": {"200": {"description": description, "content": content}}}


def _parameters(model: type[JobOptions]) -> Schema:
    program = {
        "name": "program",
        "in": "query",
        "description": "A name or digest; `identity` and `matmul` are built in.",
        "schema": _TEXT,
        "example": "matmul",
    }
    return {"parameters": [program, *_query(model)]}


def _query(model: type[Options]) -> list[Schema]:
    return [
        {
            "name": name,
            "in": "query",
            "description": field["description"],
            "schema": field["anyOf"][0] if "anyOf" in field else field,
        }
        for name, field in model.model_json_schema()["properties"].items()
    ]


EXECUTE = _parameters(RunOptions) | _body(_MATRICES) | _outputs("The outputs and the report.")
SUBMIT = _parameters(RunOptions) | _body(_MATRICES)
JOB_RESULT = _outputs("The outputs and the report.")
USAGE = {"parameters": _query(UsageQuery), "responses": {"200": {"content": {"text/csv": {}}}}}
PUT_USER = {
    "requestBody": {
        "content": {"application/json": {"schema": _named("UserLimits"), "example": {}}}
    },
    "responses": {"201": {"description": "The new user, with their token."}},
}
PROFILE = _parameters(ProfileOptions) | _body(_MATRICES)
PROFILE["responses"] = {"200": {"content": {"application/json": {"schema": _named("Profile")}}}}
PUT_TENSORS = _body({"inputs": [[1, 2, 3]]}) | _outputs("Their ids.", fields_only=True)
GET_TENSOR = _outputs("The tensor.")
PUT_PROGRAM = _body({"graph": _DOUBLE}, fields_only=True)
PUT_PROGRAM["requestBody"]["content"] |= dict.fromkeys(ONNX_MEDIA_TYPES, _BINARY)
_INFERENCE = {
    "schema": _named("InferenceRequest"),
    "example": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]},
}
INFER = {
    "requestBody": {"required": True, "content": {"application/json": _INFERENCE}},
    "responses": {"200": {"content": {"application/octet-stream": _BINARY}}},
}


def path_parameters(path: str) -> Schema:
    examples = {"name": "identity", "version": "1"}
    return {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _TEXT, "example": example}
            for name, example in examples.items()
            if f"{{{name}}}" in path
        ]
    }


def complete(document: Schema) -> Schema:
    """Add the shared schemas, the bearer token and the errors to what FastAPI generated."""
    _, models = models_json_schema(
        [
            (Graph, "validation"),
            (InferenceRequest, "validation"),
            (UserLimits, "validation"),
            (Report, "serialization"),
            (Profile, "serialization"),
        ],
        ref_template="#/components/schemas/{model}",
    )
    shape = _list({"type": "integer", "minimum": 0})
    dtype = {"enum": list(DTYPES)}
    tensor = [
        _object(["dtype", "shape", "data"], dtype=dtype, shape=shape, data=_list({}), name=_TEXT)
        | {"description": 'Flat row-major data: numbers, "nan", "inf", "-inf" or [re, im].'},
        _object(["id"], id=_TEXT) | {"description": "A resident tensor."},
        {"type": ["array", "number"], "items": {}, "description": "A bare nested list or number."},
    ]
    status = {"type": "integer"}
    problem = _object(["code", "detail"], title=_TEXT, status=status, code=_TEXT, detail=_TEXT)
    document["components"] = {
        "schemas": models["$defs"] | {"Tensor": {"anyOf": tensor}, "Problem": problem},
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    native = {PROBLEM_MEDIA_TYPE: {"schema": _named("Problem")}}
    inference = {"application/json": {"schema": _object(["error"], error=_TEXT)}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own form, which is never sent
            operation["responses"]["default"] = {
                "description": "An error.",
                "content": inference if path.startswith("/v2") else native,
            }
            if path not in OPEN_PATHS:
                operation["security"] = [{"token": []}]
    return document
