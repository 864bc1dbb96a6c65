"""Programs in, graphs out."""

from joulewire_tracer.contraction import dot_general
from joulewire_tracer.control import cond, fori_loop, scan, while_loop
from joulewire_tracer.program import Program
from joulewire_tracer.signature import Placeholder, Signature
from joulewire_tracer.tracing import trace

__all__ = [
    "Placeholder", "Program", "Signature",
    "cond", "dot_general", "fori_loop", "scan", "trace", "while_loop",
]  # fmt: skip
