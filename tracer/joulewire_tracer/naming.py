"""Names for a function's outputs, for the formats and protocols that need them."""

from collections.abc import Iterator

from joulewire_tracer.signature import Signature
from joulewire_tracer.structure import Branch, Leaf, Tree


def output_names(signature: Signature) -> list[list[str]]:
    """For each output of the graph, the paths of keys and fields by which the result holds it."""
    names: list[list[str]] = [[] for _ in range(signature.output_count)]
    for path, leaf in _paths(signature.result, ()):
        if any(isinstance(step, str) for step in path):
            names[output_of(leaf, signature)].append(".".join(map(str, path)))
    return names


def output_of(leaf: Leaf, signature: Signature) -> int:
    if leaf.kind == "argument":
        return signature.result_count + signature.written.index(leaf.index)
    return leaf.index


def _paths(tree: Tree, path: tuple[int | str, ...]) -> Iterator[tuple[tuple[int | str, ...], Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
    elif isinstance(tree, Branch):
        keys: list[int | str] = [*map(str, tree.key_values())] or [*range(len(tree.items))]
        for key, item in zip(keys, tree.items, strict=True):
            yield from _paths(item, (*path, key))
