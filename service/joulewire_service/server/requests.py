"""A run as a route hands it to the service, and as it comes back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from joulewire_protocol.codecs import Codec, Resident, bundle
from joulewire_protocol.codecs.message import Limits
from joulewire_protocol.options import RunOptions
from joulewire_protocol.tensors import Shape
from joulewire_service.messages.results import TensorInfo
from joulewire_service.messages.tasks import ReplyFormat
from joulewire_service.pool.interface import StoredObject
from joulewire_service.pool.shared_memory import Buffer
from joulewire_service.server.stores.programs import StoredProgram
from joulewire_service.server.stores.tensors import TensorStore
from joulewire_service.server.stores.users import User


class Body(NamedTuple):
    """A request's tensors, and what the server has learnt of them without decoding them."""

    codec: str
    buffer: Buffer
    types: Hashable = None  # equal for bodies whose tensors have the same types; None if unknown
    residents: tuple[str, ...] = ()
    json_bytes: int | None = None  # the size of the JSON that starts an OIP body, if more follows
    shapes: Sequence[tuple[object, Shape]] = ()  # of an OIP body's tensors, each after its dtype

    @classmethod
    def parse(cls, codec: str, buffer: Buffer, limits: Limits) -> "Body":
        """Reads a bundle's header, unless it is so large that a worker had better."""
        if codec != "bundle" or bundle.region_start(buffer.data) > bundle.CACHED_HEADER_BYTES:
            return cls(codec, buffer)
        header = bundle.read_header(buffer.data, limits)
        if header.views is not None and not header.fields:
            return cls(codec, buffer, header)
        residents = tuple(each.id for each in header.entries if isinstance(each, Resident))
        types = tuple(each for each in header.entries if isinstance(each, bundle.Slot))
        return cls(codec, buffer, None if header.fields else types, residents)

    def rows(self, limits: Limits) -> tuple[int, Hashable] | None:
        """The size of axis 0 and the rest of the types, if all tensors are here and share it."""
        shapes = self.shapes
        if self.codec == "bundle" and self.types is not None and not self.residents:
            entries = bundle.read_header(self.buffer.data, limits).entries
            shapes = [(e.dtype, e.layout.shape) for e in entries if isinstance(e, bundle.Slot)]
        sizes = {shape[0] if shape else 0 for _, shape in shapes}
        if len(sizes) != 1 or 0 in sizes:
            return None
        return sizes.pop(), tuple((dtype, shape[1:]) for dtype, shape in shapes)


class ResolvedProgram(NamedTuple):
    """The program that a request names. Without a name, its body carries the graph."""

    name: str | None
    stored: StoredProgram | None

    @property
    def key(self) -> str | None:
        return self.stored.key if self.stored else self.name

    @property
    def digest(self) -> str | None:
        return self.stored.description.digest if self.stored else self.name

    def output_names(self) -> tuple[str, ...]:
        """Only a model's outputs carry their names in replies."""
        if self.stored and self.stored.description.model:
            return tuple(port.name or "" for port in self.stored.description.outputs)
        return ()


class RunRequest(NamedTuple):
    program: ResolvedProgram
    body: Body
    options: RunOptions
    reply: ReplyFormat
    numbered_sources: bool = False
    returned_mask: int = 0  # of the outputs of a `KeepReply`, those that are sent back instead
    offers_onnxruntime: bool = False
    held: Sequence[StoredObject] = ()  # resident inputs that it keeps even if they are deleted


class RunResponse(NamedTuple):
    report: bytes  # as JSON
    data: Sequence[memoryview] = ()  # the outputs, as the request's `reply` asked
    slots: bytes | None = None  # where they lie, if `data` is a bundle's region; as JSON
    kept: Sequence[TensorInfo] = ()
    returned: Mapping[int, memoryview] | None = None  # the data of those that were not kept
    buffers: Sequence[Buffer] = ()  # in which `data` and `returned` lie


class ReplyForm(NamedTuple):
    codec: Codec
    kept: bool
    names: tuple[str, ...]  # of the outputs, where they have any


class ObjectResolver:
    """What one job's worker may fetch. All that it has found lasts as long as the job."""

    def __init__(
        self,
        tensors: TensorStore,
        user: User,
        program: StoredObject | None,
        held: Sequence[StoredObject] = (),
    ) -> None:
        self._tensors, self._user = tensors, user
        self._found = {each.key: each for each in (program, *held) if each}
        self._owners = program.constant_owners if isinstance(program, StoredProgram) else {}

    async def fetch(self, keys: Sequence[str]) -> list[StoredObject]:
        for key in keys:
            if key not in self._found:
                self._found[key] = self._owners.get(key) or self._tensors.get(self._user, key)
        return [self._found[key] for key in keys]
