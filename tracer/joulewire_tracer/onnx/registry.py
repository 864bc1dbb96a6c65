"""The table of operators. A function's signature says all that the importer knows about it.

Positional parameters are the node's inputs, and their annotations say how each arrives. The rest
are its attributes, and a `Literal` lists the values that are supported; those that several
operators share are `**attributes`, with a TypedDict. An input that was once an attribute of the
same name arrives as an array either way. `opset` and `output_count` are given to functions that
ask for them.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

Tensor: TypeAlias = Annotated[Any, "tensor"]  # traced, or plain when the node is being folded
Indices: TypeAlias = Annotated[Any, "indices"]  # plain whenever it is known
Known: TypeAlias = Annotated[Any, "known"]  # always plain: its values decide a shape
Typed: TypeAlias = Annotated[Any, "typed"]  # only its dtype and shape are read

MICROSOFT = "com.microsoft"
MAX_FOLDED = 2**16  # elements; anything larger is left for the executor to compute

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator:
    """`wide` computes 16-bit floats in float32. One that `folds` runs on plain arrays too."""

    def __init__(self, function: Callable[..., Any], *, wide: bool, folds: bool) -> None:
        self.function, self.wide, self.folds = function, wide, folds
        self.parameters = dict(inspect.signature(function).parameters)
        if shared := self.parameters.pop("attributes", None):
            self.parameters |= {
                name: shared.replace(
                    name=name, kind=shared.KEYWORD_ONLY, default=None, annotation=hint
                )
                for name, hint in get_args(shared.annotation)[0].__annotations__.items()
            }
        self.inputs = [each for each in self.parameters.values() if each.kind != each.KEYWORD_ONLY]
        self.variadic = any(each.kind == each.VAR_POSITIONAL for each in self.inputs)

    def role(self, place: int) -> Any:
        return self.inputs[min(place, len(self.inputs) - 1)].annotation if self.inputs else Tensor

    def problems(self, inputs: list[str], attributes: dict[str, Any]) -> Iterator[str]:
        """Whatever a node asks for that the function does not honour."""
        if not self.variadic and len(inputs) > len(self.inputs):
            yield f"with {len(inputs)} inputs"
        for name, value in attributes.items():
            if name not in self.parameters or name in ("opset", "output_count"):
                yield f"with the attribute {name!r:.80}"
            elif get_origin(allowed := self.parameters[name].annotation) is Literal and (
                value not in get_args(allowed)
            ):
                yield f"with {name}={value!r:.80}"
        given = {each.name for each, name in zip(self.inputs, inputs, strict=False) if name}
        for name, each in self.parameters.items():
            required = each.default is each.empty and each.kind != each.VAR_POSITIONAL
            if required and name not in (*given, *attributes, "opset", "output_count"):
                yield f"without its {name}"


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    *names: str, domain: str = "", wide: bool = False, folds: bool = True
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        entry = Operator(function, wide=wide, folds=folds)
        OPERATORS.update({(domain, name): entry for name in names})
        return function

    return register
