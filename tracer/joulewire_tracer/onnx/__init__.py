"""ONNX models as graphs. This package is the only place that imports onnx."""

from joulewire_tracer.onnx.files import read_model
from joulewire_tracer.onnx.model import Model
from joulewire_tracer.onnx.ports import Port

__all__ = ["Model", "Port", "read_model"]
