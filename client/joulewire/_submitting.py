"""Which calls can become jobs that outlive their caller, and the request that submits one."""

from collections.abc import Sequence
from typing import Any, NoReturn

from joulewire._http.messages import Request
from joulewire._invocations import FunctionInvocation, Invocation, invocation_of
from joulewire._memo import Memo, nodes_of
from joulewire._program_cache import ProgramInfo, Runnable
from joulewire._source_lines import graph_of
from joulewire_protocol.errors import TraceError
from joulewire_protocol.graph.rewrites.sources import sources_of
from joulewire_protocol.options import MEMO_HEADER, RunOptions
from joulewire_protocol.tensors import DTYPE_NAMES
from joulewire_tracer import Program, Signature
from joulewire_tracer.core.recording import current
from joulewire_tracer.core.segments import Segment
from joulewire_tracer.numpy.capture.tracing import TracedCall, trace_call
from joulewire_tracer.program.structure import Branch


class _NoBreaks:
    """Stands in for the server, so that a function is traced just as `run` would trace it."""

    keeps_results = undoes_all = True

    def __init__(self, options: RunOptions) -> None:
        self.interprets = options.verify or options.executor == "reference"

    def run(self, segment: Segment, returned: int) -> NoReturn:
        problem = (
            "this function cannot be submitted, since its graph breaks, and a job cannot wait for "
            "the Python that follows; return the values that Python needs, or use client.run"
        )
        raise TraceError("\n".join([problem, *list(current().notes)[-3:]]))


def submittable(program: Runnable, arguments: tuple[Any, ...], options: RunOptions) -> Invocation:
    if isinstance(program, (Program, str)) or not callable(program):
        return invocation_of(program, arguments)
    call = trace_call(program, arguments, server=_NoBreaks(options))
    try:
        _require_no_writes(call.binding.signature)
        _require_plain_result(call)
        if call.stores:
            raise TraceError(
                "this function cannot be submitted, since it stores into an attribute, container "
                "or global, or returns a view of an array there, and a job may end after this "
                "process has; return new arrays (`.copy()` a view), or use client.run"
            )
    except BaseException:
        call.undo()
        raise
    return FunctionInvocation(call)


def with_memo(
    invocation: Invocation, options: RunOptions, key: str, request: Request, info: ProgramInfo
) -> Request:
    """With the key, the server makes one job, however often the request is sent."""
    signature = None
    if info.signature or isinstance(invocation, FunctionInvocation):
        _require_no_writes(signature := invocation.signature(0))
        signature = signature.model_copy(update={"arguments": ()})
    graph = graph_of(invocation.program)
    sources: Sequence[str | None] = sources_of(graph) if graph else ()
    memo = Memo(
        signature=signature,
        dtypes=tuple(DTYPE_NAMES[each] for each in info.output_dtypes or ()),
        verify=options.verify,
        timeout=options.timeout,
        notes=invocation.notes,
        client_seconds=invocation.client_seconds,
    )
    text = memo.with_sources(sources).encode()
    headers = (*request.headers, ("Idempotency-Key", key), (MEMO_HEADER, str(len(text))))
    return request._replace(headers=headers, chunks=[*request.chunks, text])


def _require_no_writes(signature: Signature) -> None:
    if signature.written:
        raise TraceError(
            "this function cannot be submitted, since it writes into an argument, and a job may "
            "end after this process has; have it work on `.copy()` of that and return the copy, "
            "or use client.run"
        )


def _require_plain_result(call: TracedCall) -> None:
    for node in nodes_of(call.binding.signature.result):
        if id(node) in call.objects:
            thing = call.objects[id(node)]
            if not (isinstance(node, Branch) and isinstance(thing, tuple) and node.name):
                raise TraceError(
                    "this function cannot be submitted, since another process could not rebuild "
                    f"the {type(thing).__name__} that it returns; return arrays, scalars, strings "
                    "or None, in new tuples, named tuples, lists and dicts, or use client.run"
                )
