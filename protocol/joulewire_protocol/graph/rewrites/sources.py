"""Swaps a graph's source lines for numbered markers, and puts the lines back into messages.

A digest ignores source lines, so several clients may share one stored graph. The server runs it
with markers, and each client replaces those in what it receives by its own lines.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import TypeAlias, TypeVar

from joulewire_protocol.graph.blocks import Block, blocks_of
from joulewire_protocol.graph.graph import Graph
from joulewire_protocol.text import escape_unprintable

# A marker, with the words around it where a message has the usual ones.
_MARKER = re.compile(r", from <node ([0-9]{1,9})>| \(at <node ([0-9]{1,9})>\)|<node ([0-9]{1,9})>")
_AnyBlock = TypeVar("_AnyBlock", bound=Block)
Sources: TypeAlias = Graph | Sequence[str | None]  # a graph, or what `sources_of` gives for it


def number_sources(graph: Graph) -> Graph:
    """The same graph, but each node's `source` is `<node N>`, counting in `walk` order from 0."""
    return _numbered(graph, count())


def sources_of(graph: Graph) -> list[str | None]:
    return [node.source for node, _ in graph.walk()]


def restore_sources(text: str, graph: Sources) -> str:
    """`text` with each marker replaced by that node's source, its control characters escaped.

    If the node has no source, the marker is removed with the words that introduce it, and a text
    that is only a marker becomes empty.
    """
    if "<node " not in text:
        return text
    sources = sources_of(graph) if isinstance(graph, Graph) else graph

    def restore(match: re.Match[str]) -> str:
        digits = match[1] or match[2] or match[3]
        if int(digits) >= len(sources):
            return match[0]
        if source := sources[int(digits)]:
            return match[0].replace(f"<node {digits}>", escape_unprintable(source))
        return "an unknown line" if match[3] and match[0] != text else ""

    return _MARKER.sub(restore, text)


def _numbered(block: _AnyBlock, numbers: Iterator[int]) -> _AnyBlock:
    nodes = []
    for node in block.nodes:
        marker = f"<node {next(numbers)}>"
        nested = {name: _numbered(inner, numbers) for name, inner in blocks_of(node).items()}
        nodes.append(node.model_copy(update={"source": marker, **nested}))
    return block.model_copy(update={"nodes": tuple(nodes)})
