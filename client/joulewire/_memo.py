"""What a submitted job carries, so that any process can present its result as `run` would."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pydantic import ValidationError, model_validator

from joulewire._results import plain_signature
from joulewire_protocol.errors import LimitError, PayloadError, UnsupportedError
from joulewire_protocol.options import MAX_MEMO_BYTES
from joulewire_protocol.reports import Part
from joulewire_protocol.tensors import DtypeName
from joulewire_protocol.units import format_bytes
from joulewire_tracer import Signature
from joulewire_tracer.program.signature import Binding
from joulewire_tracer.program.structure import Branch, Tree

_VERSION = 1  # raised only by a change that an older SDK would misread; it ignores new fields


class Memo(Part):
    """The defaults stand for a job that another kind of client submitted."""

    joulewire_memo: int = _VERSION
    signature: Signature | None = None  # without its arguments
    dtypes: tuple[DtypeName, ...] = ()  # of the outputs, which the codec `ref` does not carry
    verify: bool = False
    timeout: float | None = None
    lines: tuple[str | None, ...] = ()  # the graph's distinct source lines
    node_lines: tuple[int, ...] = ()  # each node's place among them
    notes: tuple[str, ...] = ()
    client_seconds: float = 0.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not all(0 <= place < len(self.lines) for place in self.node_lines):
            raise ValueError("a node's source line is missing")
        return self

    @classmethod
    def decode(cls, text: str | None) -> Self:
        try:
            document = json.loads(text or "")
            version = document["joulewire_memo"]
        except (ValueError, TypeError, KeyError, RecursionError):
            return cls()
        if version != _VERSION:
            raise UnsupportedError(
                f"a newer SDK submitted this job (its memo has version {version!r:.20}); "
                "upgrade joulewire to read its result"
            )
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise PayloadError(
                f"this job's memo is damaged ({error.errors()[0]['msg']:.200}); submit it again"
            ) from None

    def encode(self) -> bytes:
        """Source lines only improve errors, so they are dropped where they do not fit."""
        for left_out in (None, {"lines", "node_lines"}):
            text = json.dumps(self.model_dump(exclude=left_out), separators=(",", ":"))
            if len(text) <= MAX_MEMO_BYTES:
                return text.encode()
        raise LimitError(
            f"describing this call's result takes {format_bytes(len(text))}, and a job can keep "
            f"{format_bytes(MAX_MEMO_BYTES)}; return a few arrays in place of many items or much "
            "text"
        )

    def with_sources(self, sources: Sequence[str | None]) -> Self:
        places = {line: place for place, line in enumerate(dict.fromkeys(sources))}
        node_lines = tuple(places[line] for line in sources)
        return self.model_copy(update={"lines": tuple(places), "node_lines": node_lines})

    def sources(self) -> list[str | None] | None:
        return [self.lines[place] for place in self.node_lines] or None

    def value(self, outputs: Sequence[Any]) -> Any:
        signature = self.signature or plain_signature(len(outputs))
        examples = {
            id(node): kind._make(node.items)
            for node in nodes_of(signature.result)
            if isinstance(node, Branch) and (kind := _imported_namedtuple(node))
        }
        return Binding(signature, []).rebuild(outputs, examples)


def nodes_of(tree: Tree) -> Iterator[Tree]:
    yield tree
    for item in tree.items if isinstance(tree, Branch) else ():
        yield from nodes_of(item)


def _imported_namedtuple(node: Branch) -> Any:
    """Its own class, if this process has that. A memo never causes an import."""
    if node.kind != "namedtuple":
        return None
    module, _, name = node.name.rpartition(".")
    kind: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_make")
    return kind if is_tuple and list(kind._fields) == node.key_values() else None
