"""A call that differs from an earlier one only in its tensors' values is not prepared again."""

from collections.abc import Sequence
from typing import NamedTuple

from joulewire_protocol.codecs import Message, bundle
from joulewire_protocol.options import ExecutorChoice, Precision
from joulewire_protocol.tensors import Array
from joulewire_service.worker.input_binding import Call
from joulewire_service.worker.planner import Candidates

_CACHED_CALLS = 64


class CallForm(NamedTuple):
    """All of a call but the values of its tensors."""

    program: str
    header: bundle.Header
    executor: ExecutorChoice
    precision: Precision
    numbered_sources: bool
    offers_onnxruntime: bool


class _PreparedCall(NamedTuple):
    positions: Sequence[int]  # of each input among the body's tensors, which names may reorder
    call: Call  # whose arguments are only the constants
    candidates: Candidates


class PreparedCallCache:
    """It must be cleared whenever a program or a plan may have left its own cache."""

    def __init__(self) -> None:
        self._calls: dict[CallForm, _PreparedCall] = {}

    def clear(self) -> None:
        self._calls.clear()

    def get(self, form: CallForm, body: Array) -> tuple[Call, Candidates] | None:
        if (prepared := self._calls.get(form)) is None:
            return None
        positions, (key, graph, constants, types, orders), candidates = prepared
        tensors = Message(form.header.tensors(body, bundle.region_start(body))).arrays()
        arguments = [*[tensors[position] for position in positions], *constants]
        return Call(key, graph, arguments, types, orders), candidates

    def add(self, form: CallForm, message: Message, call: Call, candidates: Candidates) -> None:
        """Only for a program whose graph does not depend on its inputs' values."""
        count = len(message.tensors)
        sent = {id(tensor): position for position, tensor in enumerate(message.tensors)}
        positions = [sent[id(each)] for each in call.arguments[:count] if id(each) in sent]
        if len(positions) == count:  # none is a resident tensor
            if len(self._calls) >= _CACHED_CALLS:
                self.clear()
            constants_only = call._replace(arguments=call.arguments[count:])
            self._calls[form] = _PreparedCall(positions, constants_only, candidates)
