"""What every primitive has in common, and the vocabulary of their type rules."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from joulewire_protocol.tensors import MAX_BYTES, Dtype, TensorType, kind_of

Natural: TypeAlias = Annotated[int, Field(strict=True, ge=0, le=MAX_BYTES)]
Positive: TypeAlias = Annotated[int, Field(strict=True, ge=1, le=MAX_BYTES)]
Naturals: TypeAlias = tuple[Natural, ...]
Positives: TypeAlias = tuple[Positive, ...]
Types: TypeAlias = Sequence[TensorType]

# Sets of dtypes, as strings of `kind_of` letters.
ANY = "biufc"
REAL = "biuf"
NUMBER = "iufc"
BITS = "biu"
INTEGER = "iu"
INEXACT = "fc"
FLOAT = "f"
KIND_NAMES = {"b": "bool", "i": "signed", "u": "unsigned", "f": "float", "c": "complex"}


class RuleError(ValueError):
    """A broken constraint of a primitive. Whoever knows the node's place adds it."""


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Primitive(Model):
    """One node. `inputs` are the numbers of earlier values; `source` is the user's line."""

    inputs: Naturals = ()
    source: Annotated[str, Field(max_length=1000)] | None = None

    arity: ClassVar[int | None] = 1  # None where the rule counts for itself

    def check_arity(self, count: int) -> None:
        if self.arity is not None and count != self.arity:
            raise RuleError(f"it takes {self.arity} operands, not {count}")

    def infer(self, operands: Types) -> Types:
        """The types of this node's results."""
        self.check_arity(len(operands))
        results = self.rule(operands)
        for result in results:
            if not result.addressable:
                raise RuleError(f"its result {result} is too large for any array")
        return results

    def rule(self, operands: Types) -> Types:
        raise NotImplementedError


def require(condition: bool, constraint: str) -> None:
    if not condition:
        raise RuleError(constraint)


def require_kind(operand: TensorType, kinds: str) -> None:
    if kind_of(operand.dtype) not in kinds:
        raise RuleError(f"the dtype must be {' or '.join(KIND_NAMES[kind] for kind in kinds)}")


def require_axes(axes: Sequence[int], rank: int, name: str) -> None:
    for axis in axes:
        if not 0 <= axis < rank:
            raise RuleError(f"{name} names axis {axis}, which is out of range for rank {rank}")
    if len(set(axes)) != len(axes):
        raise RuleError(f"{name} names an axis twice")


def require_each_axis(rank: int, **attributes: Sequence[object]) -> None:
    for name, entries in attributes.items():
        if len(entries) != rank:
            raise RuleError(f"{name} must have {rank} entries, not {len(entries)}")


def without(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def is_half(dtype: Dtype) -> bool:
    """Whether a dtype is float16 or bfloat16, whose arithmetic is done wider and then rounded."""
    return dtype.itemsize == 2 and kind_of(dtype) == "f"
