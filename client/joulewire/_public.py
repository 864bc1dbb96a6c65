"""The names that `joulewire` exports."""

from joulewire._client import AsyncClient, Client
from joulewire._files import read, write
from joulewire._local import local
from joulewire._programs import from_torch, load
from joulewire._resident import ResidentTensor
from joulewire._results import Result
from joulewire_protocol.comparison import Comparison, compare
from joulewire_protocol.errors import (
    AuthenticationError,
    BusyError,
    ComputationError,
    ConnectError,
    DeadlineError,
    ForbiddenError,
    GraphError,
    InputError,
    JoulewireError,
    LimitError,
    MediaTypeError,
    PayloadError,
    ProgramNotFoundError,
    RequestError,
    StalledBodyError,
    StorageError,
    TensorNotFoundError,
    TraceError,
    UnsupportedError,
    VerificationError,
    WorkerLostError,
)
from joulewire_protocol.profiles import Profile
from joulewire_protocol.reports import Report
from joulewire_protocol.warnings import JoulewireWarning
from joulewire_tracer import (
    Program,
    cond,
    default_rng,
    dot_general,
    fori_loop,
    scan,
    trace,
    while_loop,
)

__all__ = [
    "AsyncClient", "AuthenticationError", "BusyError", "Client", "Comparison", "ComputationError",
    "ConnectError", "DeadlineError", "ForbiddenError", "GraphError", "InputError", "JoulewireError",
    "JoulewireWarning", "LimitError", "MediaTypeError", "PayloadError", "Profile", "Program",
    "ProgramNotFoundError", "Report", "RequestError", "ResidentTensor", "Result",
    "StalledBodyError", "StorageError", "TensorNotFoundError", "TraceError", "UnsupportedError",
    "VerificationError", "WorkerLostError", "compare", "cond", "default_rng", "dot_general",
    "fori_loop", "from_torch", "load", "local", "read", "scan", "trace", "while_loop", "write",
]  # fmt: skip
