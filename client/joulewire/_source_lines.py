"""Puts a program's own source lines into what the server says about it.

The server shares one stored graph among all who send its digest, so it quotes numbered markers.
"""

from typing import Any, TypeVar

from pydantic import BaseModel

from joulewire_protocol.graph import Graph
from joulewire_protocol.graph.rewrites.sources import Sources, number_sources, restore_sources
from joulewire_protocol.reports import Report
from joulewire_tracer.program.frozen import Program, TracedProgram

NUMBERED_HEADER = ("Joulewire-Sources", "numbered")
_MARKER_START = "<node "
_Model = TypeVar("_Model", bound=BaseModel)


def graph_of(program: Program | str) -> Graph | None:
    """None for a name or an ONNX model, whose graph only the server has."""
    return program.graph if isinstance(program, TracedProgram) else None


def with_markers(program: Program) -> Program:
    """What is uploaded under a digest, so that a server that ignores the header quotes markers."""
    if not isinstance(program, TracedProgram):
        return program
    return TracedProgram(number_sources(program.graph), program.constants, program.signature)


def restore_in_error(error: Exception, graph: Sources | None) -> None:
    if graph is not None:
        error.args = (restore_sources(str(error), graph),)


def restore_in_report(report: Report | bytes, graph: Sources | None) -> Report | bytes:
    """Most reports quote no line, and those are left unparsed."""
    if isinstance(report, bytes):
        if _MARKER_START.encode() not in report:
            return report
        report = Report.model_validate_json(report)
    return restore_in_model(report, graph)


def restore_in_model(model: _Model, graph: Sources | None) -> _Model:
    if graph is None:
        return model
    return model.model_copy(update={name: _restore(value, graph) for name, value in model})


def _restore(value: Any, graph: Sources) -> Any:
    if type(value) is str and _MARKER_START in value:
        return restore_sources(value, graph) or None  # the `source` of a node that has none
    if type(value) is tuple:
        return tuple(_restore(item, graph) for item in value)
    return restore_in_model(value, graph) if isinstance(value, BaseModel) else value
