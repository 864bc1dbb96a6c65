"""Names for a function's outputs, for the formats and protocols that need them."""

from collections.abc import Iterator

from joulewire_tracer.signature import Signature
from joulewire_tracer.structure import Branch, Leaf, Tree


def output_names(signature: Signature) -> list[str | None]:
    """For each output of the graph, the keys and fields that lead to it, if there are any."""
    names: list[str | None] = [None] * signature.output_count
    for path, leaf in _paths(signature.result, ()):
        if leaf.kind != "argument" and any(isinstance(step, str) for step in path):
            names[leaf.index] = names[leaf.index] or ".".join(map(str, path))
    return names


def _paths(tree: Tree, path: tuple[int | str, ...]) -> Iterator[tuple[tuple[int | str, ...], Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
    elif isinstance(tree, Branch):
        keys: list[int | str] = [*map(str, tree.key_values())] or [*range(len(tree.items))]
        for key, item in zip(keys, tree.items, strict=True):
            yield from _paths(item, (*path, key))
