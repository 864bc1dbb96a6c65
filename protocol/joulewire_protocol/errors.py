"""The error tree. Each error has a stable code, and the HTTP status that carries it."""

from typing import Any, ClassVar

_BY_CODE: dict[str, type["JoulewireError"]] = {}


class JoulewireError(Exception):
    """An unexpected failure of the server. Every other error derives from this one."""

    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)


class PayloadError(JoulewireError):
    """A payload or file is malformed."""

    code = "malformed_payload"
    status = 400


class RequestError(JoulewireError):
    """An option, name, header or setting is not valid."""

    code = "invalid_request"
    status = 400


class MethodError(RequestError):
    """The route does not take this HTTP method."""

    code = "method_not_allowed"
    status = 405


class AuthenticationError(JoulewireError):
    """The bearer token is missing or wrong."""

    code = "unauthorized"
    status = 401


class ForbiddenError(JoulewireError):
    """The caller may not do this, or a server without a token got a foreign Host or Origin."""

    code = "forbidden"
    status = 403


class NotFoundError(JoulewireError):
    """There is no such route."""

    code = "not_found"
    status = 404


class ProgramNotFoundError(NotFoundError):
    """The server holds no program of that name or digest, or lacks one of its constants."""

    code = "program_not_found"


class ProgramChangedError(ProgramNotFoundError):
    """The name was registered again since the etag in `If-Match` was read."""

    code = "program_changed"
    status = 412


class TensorNotFoundError(NotFoundError):
    """A resident tensor was deleted, has expired, or never existed."""

    code = "tensor_not_found"


class JobNotFoundError(NotFoundError):
    """The caller has no job of that id: it has expired, or never existed."""

    code = "job_not_found"


class JobPendingError(JoulewireError):
    """A job's result was asked for before the job had ended."""

    code = "job_pending"
    status = 409


class JobCancelledError(JoulewireError):
    """The job was cancelled, by its user or the administrator."""

    code = "job_cancelled"
    status = 409


class JobLostError(JoulewireError):
    """The server stopped while it held the job or its result."""

    code = "job_lost"
    status = 410


class StalledBodyError(JoulewireError):
    """An upload stopped before its end."""

    code = "stalled_body"
    status = 408


class LimitError(JoulewireError):
    """A request is over one of the server's limits, which the message names."""

    code = "limit_exceeded"
    status = 413


class QuotaError(LimitError):
    """A user is over a limit of their own. The message names it, and says when it lifts."""

    code = "quota_exceeded"
    status = 429

    def __init__(self, message: str, retry_seconds: int | None = None) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class MediaTypeError(JoulewireError):
    """Content-Type, Accept or a file's suffix names no known format."""

    code = "unsupported_media_type"
    status = 415


class GraphError(JoulewireError):
    """A graph is not valid."""

    code = "invalid_graph"
    status = 422


class InputError(JoulewireError):
    """The inputs do not fit the program."""

    code = "input_mismatch"
    status = 422


class UnsupportedError(JoulewireError):
    """A format, executor, device or installation cannot do what was asked."""

    code = "unsupported"
    status = 422


class ComputationError(JoulewireError):
    """The program failed where NumPy would raise: an index out of range, a singular matrix."""

    code = "computation_failed"
    status = 422


class WorkerLostError(JoulewireError):
    """The worker died under this job, and again when it was retried."""

    code = "worker_lost"


class DeviceLostError(JoulewireError):
    """The accelerator failed under this job in a way that only a new worker process can mend."""

    code = "device_lost"


class BusyError(JoulewireError):
    """The server cannot take the job now; try again."""

    code = "busy"
    status = 503


class DeadlineError(JoulewireError):
    """Waiting, compiling and running took longer than the timeout."""

    code = "deadline_exceeded"
    status = 504


class StorageError(JoulewireError):
    """A file could not be read or written; what was stored before is intact."""

    code = "storage_failed"
    status = 507


class ConnectError(JoulewireError):
    """The SDK could not start, reach or understand the server."""

    code = "connection_failed"


class TraceError(JoulewireError):
    """A function cannot be turned into a graph."""

    code = "trace_failed"
    status = 422


class VerificationError(JoulewireError):
    """The executor's outputs differ from the reference's; `.result` holds them and the report."""

    code = "verification_failed"

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def from_code(code: str, message: str) -> JoulewireError:
    """Rebuild an error that crossed a process boundary."""
    return _BY_CODE.get(code, JoulewireError)(message)
