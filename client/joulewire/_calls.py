"""Every call of the SDK, written once as steps that do no I/O themselves."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlencode

from joulewire import _notes, _resident, _source_lines
from joulewire._http.errors import BadGatewayError, foreign_reply
from joulewire._http.exchange import Deadline, exchange, exchange_json
from joulewire._http.messages import Headers, Reply, Request, Steps
from joulewire._invocations import Invocation, TracedInvocation, invocation_of
from joulewire._keeping import Keeping
from joulewire._program_cache import ProgramCache, ProgramInfo, Runnable
from joulewire._releasing import Releaser
from joulewire._resident import Drive, ResidentTensor
from joulewire._results import Destinations, Result, value_without_writing
from joulewire._scopes import add_to_scope
from joulewire._segments import SegmentedCall
from joulewire._sweeps import Sweeps
from joulewire_protocol.codecs import (
    BY_MEDIA_TYPE,
    BY_NAME,
    DEFAULT_LIMITS,
    REPORT_HEADER,
    Chunks,
    Codec,
    Message,
    Resident,
    bundle,
    codec_named,
)
from joulewire_protocol.codecs.numbers import narrow
from joulewire_protocol.errors import (
    ComputationError,
    DeadlineError,
    InputError,
    JoulewireError,
    ProgramNotFoundError,
    RequestError,
    UnsupportedError,
    VerificationError,
)
from joulewire_protocol.graph.rewrites.sources import Sources
from joulewire_protocol.options import (
    RELEASE_HEADER,
    JobOptions,
    ProfileOptions,
    RegisterOptions,
    RunOptions,
    check_name,
)
from joulewire_protocol.profiles import Profile
from joulewire_protocol.reports import Report
from joulewire_protocol.tensors import Dtype, TensorType, as_tensor
from joulewire_protocol.totals import total_report
from joulewire_tracer import Program
from joulewire_tracer.core.failures import failed_check
from joulewire_tracer.program.naming import output_of
from joulewire_tracer.program.structure import leaves

_BUNDLE = BY_NAME["bundle"]
_EXACT = (None, None, 0)  # the defaults of rtol, atol and max_mismatches
_MOVING = ("constant", "reshape", "slice", "update_slice", "concatenate")
_ATTEMPTS = 3  # a full program cache may drop a graph between its upload and its run


class Calls:
    def __init__(self, codec: str, drive: Drive, releaser: Releaser) -> None:
        self._codec, self._drive, self.releaser = codec_named(codec), drive, releaser
        self.cache, self._sweeps = ProgramCache(), Sweeps()
        self._accelerators: dict[str, str | None] = {}  # by node

    def call(
        self, program: Runnable, arguments: tuple[Any, ...], options: RunOptions, out: Any
    ) -> Steps[Result]:
        invocation = yield from self.invocation(program, arguments, options, out)
        return (yield from self.run(invocation, options, out))

    def invocation(
        self, program: Runnable, arguments: tuple[Any, ...], options: RunOptions, out: Any = None
    ) -> Steps[Invocation]:
        """Traces a function, which runs all but the last segment of its graph."""
        if isinstance(program, (Program, str)) or not callable(program):
            return invocation_of(program, arguments)
        check_options(options, out)
        keeps = options.keep or out is not None
        call = SegmentedCall(partial(Calls.run, self), self.releaser, options, keeps_results=keeps)
        return (yield from call.traced(program, arguments))

    def run(
        self,
        invocation: Invocation,
        options: RunOptions,
        out: Any = None,
        kept: list[ResidentTensor] | None = None,
    ) -> Steps[Result]:
        """`kept` receives the results that stay on the server, in place of the caller's scope."""
        with Keeping(self.releaser) as keeping:
            try:
                check_options(options, out)
                if invocation.earlier_reports and _only_moves(invocation.program):
                    options = options.model_copy(update={"executor": "reference"})  # no compiling
                self.generalise(invocation)
                info, reply = yield from self.send("execute", invocation, options, out, keeping)
                outputs, report = self.decode(reply, info.output_dtypes)
                graph = _source_lines.graph_of(invocation.program)
                report = _source_lines.restore_in_report(report, graph)
                signature = invocation.signature(len(outputs))
                verification = Result(None, report).report.verification if options.verify else None
                failed = options.verify and not (verification and verification.passed)
                written, results = invocation.written_handles(), []
                moving = {} if failed else written
                if options.keep or written:
                    side = invocation.side_outputs()
                    staying = [i for i in range(len(outputs)) if options.keep and i not in side]
                    results = [outputs[index] for index in staying]
                    yield from keeping.download_all_but(outputs, {*staying, *moving})
                if invocation.earlier_reports:
                    report = total_report(
                        [*invocation.earlier_reports, Result(None, report).report]
                    )
                if failed:
                    found = Result(value_without_writing(signature, outputs), report)
                    keeping.commit(results, moving, outputs)
                    self._hand_over(results, kept)
                    raise VerificationError(str(verification), found)
                if _notes.needs_notes(report, invocation):
                    report = yield from _notes.noted(report, invocation, self.accelerator_of)
                if out is not None:
                    destinations = Destinations(signature, out)
                    destinations.check([TensorType(each.dtype, each.shape) for each in outputs])
                value = invocation.finish(outputs)
            except BaseException:
                invocation.abandon()
                raise
            if results or moving:
                keeping.commit(results, moving, outputs)
                self._hand_over(results, kept)
        return Result(value if out is None else destinations.fill(outputs), report)

    def _hand_over(self, results: list[ResidentTensor], kept: list[ResidentTensor] | None) -> None:
        if kept is None:
            add_to_scope(self.releaser, results)
        else:
            kept += results

    def generalise(self, invocation: Invocation) -> None:
        if isinstance(invocation, TracedInvocation) and self._codec_of(invocation).has_fields:
            program = invocation.traced_program
            if invocation.program is program and not self.cache.knows(program):
                general = self._sweeps.generalised(program, repeats=invocation.repeats)
                invocation.program, invocation.lifted_inputs = general

    def _codec_of(self, invocation: Invocation) -> Codec:
        return _BUNDLE if invocation.is_segment else self._codec

    def profile(self, invocation: Invocation, options: ProfileOptions) -> Steps[Profile]:
        invocation.abandon()  # a profile only measures
        _, reply = yield from self.send("profile", invocation, options)
        profile = Profile.model_validate_json(reply.body.tobytes())
        return _source_lines.restore_in_model(profile, _source_lines.graph_of(invocation.program))

    def changes_caller(self, invocation: Invocation, timeout_seconds: float | None) -> Steps[bool]:
        """Also uploads the program, so that the runs of a `map` do not each do that."""
        try:
            self.generalise(invocation)
            return invocation.changes_caller(
                (yield from self.describe(invocation.program, timeout_seconds))
            )
        except BaseException:
            invocation.abandon()
            raise

    def describe(
        self, program: Program | str, timeout_seconds: float | None = None
    ) -> Steps[ProgramInfo]:
        try:
            return (yield from self.cache.resolve(program, Deadline(timeout_seconds)))
        except JoulewireError as error:
            _source_lines.restore_in_error(error, _source_lines.graph_of(program))
            raise

    def put(self, array: Any) -> Steps[ResidentTensor]:
        if isinstance(array, Mapping):
            raise UnsupportedError(
                f"put takes one array, not a {type(array).__name__}; put each of its arrays, as in "
                "{name: client.put(array) for name, array in arrays.items()}"
            )
        chunks = _BUNDLE.encode(Message([as_tensor(array)]))
        with Keeping(self.releaser) as keeping:
            headers = (("Content-Type", _BUNDLE.media_type), keeping.key_header())
            reply = yield from exchange(Request("POST", "/v1/tensors", headers, chunks))
            (tensor,), _ = self.decode(reply, None)
            assert isinstance(tensor, ResidentTensor)
            add_to_scope(self.releaser, [tensor])
        return tensor

    def tensor(self, tensor_id: str) -> Steps[ResidentTensor]:
        request = Request("GET", f"{_resident.route_of(tensor_id)}?data=false")
        (entry,) = (yield from exchange_json(request))["outputs"]
        return self._handle(entry)

    def tensors(self) -> Steps[list[ResidentTensor]]:
        listing = yield from exchange_json(Request("GET", "/v1/tensors"))
        return list(map(self._handle, listing["tensors"]))

    def _handle(self, entry: dict[str, Any]) -> ResidentTensor:
        return ResidentTensor(Resident(entry["id"], entry["dtype"], entry["shape"]), self._drive)

    def register(self, name: str, program: Program, max_batch_size: int | None) -> Steps[None]:
        if isinstance(program, str) and not isinstance(name, str):
            raise RequestError(
                f"register takes the name first: register({program!r:.150}, program)"
            )
        if not isinstance(program, Program):
            raise RequestError("register takes a Program; make one with jw.trace or jw.load")
        options = RegisterOptions.parse({"max_batch_size": max_batch_size})
        query = urlencode(options.model_dump(exclude_none=True))
        yield from self.cache.upload(check_name(name), program, Deadline(None), query=query)

    def programs(self) -> Steps[dict[str, dict[str, Any]]]:
        listing = yield from exchange_json(Request("GET", "/v1/programs"))
        return {description["name"]: description for description in listing["programs"]}

    def info(self) -> Steps[dict[str, Any]]:
        info: dict[str, Any] = yield from exchange_json(Request("GET", "/v1/info"))
        return info

    def accelerator_of(self, node: str) -> Steps[str | None]:
        if node not in self._accelerators:
            devices = (yield from self.info())["devices"]
            names = (d["name"] for d in devices if d["node"] == node and d["kind"] != "cpu")
            self._accelerators[node] = next(names, None)
        return self._accelerators[node]

    def send(
        self,
        route: str,
        invocation: Invocation,
        options: JobOptions,
        out: Any = None,
        keeping: Keeping | None = None,
        amend: Callable[[Request, ProgramInfo], Request] | None = None,
    ) -> Steps[tuple[ProgramInfo, Reply]]:
        """Send a job, and send it again if what was cached of its program turns out to be stale."""
        program = invocation.program
        codec = self._codec_of(invocation)
        headers: Headers = (("Content-Type", codec.media_type),)
        deadline = invocation.deadline or Deadline(options.timeout)
        graph = _source_lines.graph_of(program)
        if invocation.unused_ids:
            headers += ((RELEASE_HEADER, ",".join(invocation.unused_ids)),)
        if graph is not None:
            headers += (_source_lines.NUMBERED_HEADER,)
        attempts = 0
        try:
            while True:
                attempts += 1
                cached = self.cache.knows(program)
                info = yield from self.cache.resolve(program, deadline)
                try:
                    inputs = invocation.bind(info)
                    if out is not None:
                        _check_destinations(invocation, info, out)
                    asked, keep_headers = (
                        keeping.request(invocation, options) if keeping else (options, ())
                    )
                    etag = (("If-Match", f'"{info.etag}"'),) if info.etag else ()
                    request = Request(
                        "POST",
                        _path(route, info.name, asked),
                        (*headers, *etag, *keep_headers),
                        _encode(codec, inputs),
                        deadline.remaining_seconds(),
                    )
                    return info, (yield from exchange(amend(request, info) if amend else request))
                except (ProgramNotFoundError, InputError, BadGatewayError) as error:
                    if attempts >= _ATTEMPTS or not _may_be_stale(program, error, cached=cached):
                        raise
                    self.cache.forget(program)
        except JoulewireError as error:
            restate(error, deadline, graph)
            raise

    def decode(
        self, reply: Reply, dtypes: Sequence[Dtype] | None
    ) -> tuple[list[Any], Report | bytes]:
        codec = BY_MEDIA_TYPE.get(reply.headers.get("content-type", "").partition(";")[0])
        if codec is None:
            raise foreign_reply(reply)
        if codec is _BUNDLE:
            tensors, report = bundle.decode_reply(reply.body)
        else:
            message = codec.decode(reply.body, DEFAULT_LIMITS)
            tensors, report = message.tensors, message.fields.get("report")
        outputs: list[Any] = [
            ResidentTensor(each, self._drive) if type(each) is Resident else each
            for each in tensors
        ]
        if codec.name == "ref" and dtypes:
            pairs = zip(outputs, dtypes, strict=True)
            outputs = [narrow(array, dtype, "an output") for array, dtype in pairs]
        report = report or reply.headers[REPORT_HEADER.lower()].encode()
        return outputs, report if isinstance(report, bytes) else Report.model_validate(report)


def restate(error: JoulewireError, deadline: Deadline, graph: Sources | None) -> None:
    """Puts the server's error in the caller's terms: their timeout, lines and exception class."""
    if isinstance(error, DeadlineError):
        deadline.restate(error)
    _source_lines.restore_in_error(error, graph)
    if type(error) is ComputationError:  # handlers of NumPy's own error catch it too
        error.__class__ = type(failed_check(str(error)))


def _encode(codec: Codec, inputs: Sequence[Any]) -> Chunks:
    tensors = [Resident(each.id) if isinstance(each, ResidentTensor) else each for each in inputs]
    return bundle.encode_tensors(tensors) if codec is _BUNDLE else codec.encode(Message(tensors))


def _only_moves(program: Program | str) -> bool:
    graph = _source_lines.graph_of(program)
    return graph is not None and all(node.op in _MOVING for node in graph.nodes)


def check_options(options: RunOptions, out: Any) -> None:
    if options.keep and out is not None:
        raise RequestError("keep=True leaves the results on the server, so out= has no use")
    if not options.verify and (options.rtol, options.atol, options.max_mismatches) != _EXACT:
        raise RequestError("rtol, atol and max_mismatches apply only with verify=True")


def _check_destinations(invocation: Invocation, info: ProgramInfo, out: Any) -> None:
    if moving := invocation.written_handles():
        signature = invocation.signature(0)
        if any(output_of(leaf, signature) in moving for leaf in leaves(signature.result)):
            raise InputError(
                "out= cannot receive a resident argument that the function writes and returns; "
                "run without out=, and download it with .numpy()"
            )
    if info.outputs is not None:
        invocation.require_plain_result()
        Destinations(invocation.signature(len(info.outputs)), out).check(info.outputs)


def run_options(**given: Any) -> RunOptions:
    try:
        return _cached_run_options(**given)
    except TypeError:  # an option cannot be hashed, so it is not a valid one
        return RunOptions.parse(given)


def _may_be_stale(program: Program | str, error: JoulewireError, *, cached: bool) -> bool:
    if isinstance(error, InputError):  # the name may now stand for a program with other inputs
        return cached and isinstance(program, str)
    return cached or isinstance(error, ProgramNotFoundError)


@lru_cache(256, typed=True)
def _cached_run_options(**given: Any) -> RunOptions:
    return RunOptions.parse(given)


@lru_cache(256)
def _path(route: str, program: str, options: JobOptions) -> str:
    query = {"program": program} | options.model_dump(exclude_defaults=True, exclude={"timeout"})
    return f"/v1/{route}?{urlencode(query, safe=':')}"
