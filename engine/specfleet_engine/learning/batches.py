"""Packs examples into one row of tokens, as a prefix tree. A shared start is computed once, and little is padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from specfleet_engine.learning.examples import Example

_PACK_TOKENS = 1024
"""A pack takes no further example beyond this size, since its attention costs the square."""
_SIZE_MULTIPLE = 32
"""Matrix libraries prepare code for each shape that they meet, so packs come in few sizes."""
_ROOT = -1


class Labels(NamedTuple):
    """What the target did at each reply token."""

    tokens: torch.Tensor  # [rows]
    temperatures: torch.Tensor  # [rows]
    top_ids: torch.Tensor  # [rows, TOP_TOKENS]
    top_logprobs: torch.Tensor  # [rows, TOP_TOKENS], and -inf where the sample has none

    def split(self, rows: int) -> list["Labels"]:
        return [Labels(*parts) for parts in zip(*(tensor.split(rows) for tensor in self), strict=True)]


class Pack(NamedTuple):
    tokens: torch.Tensor  # [nodes]
    positions: torch.Tensor  # [nodes]
    visible: torch.Tensor  # [nodes, nodes] of bool: each node's ancestors, and itself
    rows: torch.Tensor  # [rows]: for each reply token, in the examples' order, the node that predicts it
    labels: Labels


def packs(examples: Sequence[Example], device: torch.device) -> Iterator[Pack]:
    tree = _Tree()
    for example in examples:
        if tree.examples and len(tree.nodes) + tree.count_missing(example) > _PACK_TOKENS:
            yield tree.pack(device)
            tree = _Tree()
        tree.add(example)
    yield tree.pack(device)


class _Tree:
    def __init__(self) -> None:
        self.examples: list[Example] = []
        self.nodes: dict[tuple[int, int], int] = {}
        """A node's number, by its parent's number and its token. A parent has a lower number than its children."""
        self._rows: list[int] = []

    def count_missing(self, example: Example) -> int:
        """Returns how many nodes the example would add."""
        inputs = _inputs(example)
        node = _ROOT
        for index, token in enumerate(inputs):
            if (node, token) not in self.nodes:
                return len(inputs) - index
            node = self.nodes[node, token]
        return 0

    def add(self, example: Example) -> None:
        path = [_ROOT]
        for token in _inputs(example):
            path.append(self.nodes.setdefault((path[-1], token), len(self.nodes)))
        self._rows += path[-len(example.reply) :]
        self.examples.append(example)

    def pack(self, device: torch.device) -> Pack:
        edges = [*self.nodes, *[(_ROOT, 0)] * (-len(self.nodes) % _SIZE_MULTIPLE)]
        visible = torch.eye(len(edges), dtype=torch.bool).numpy()
        for node, (parent, _) in enumerate(edges):
            if parent != _ROOT:
                visible[node] |= visible[parent]
        examples = self.examples
        labels = (
            torch.tensor([token for example in examples for token in example.reply]),
            torch.tensor([float(example.temperature) for example in examples for _ in example.reply]),
            torch.cat([example.top_ids for example in examples]),
            torch.cat([example.top_logprobs for example in examples]),
        )
        return Pack(
            tokens=torch.tensor([token for _, token in edges], device=device),
            positions=torch.tensor(visible.sum(1) - 1, device=device),
            visible=torch.tensor(visible, device=device),
            rows=torch.tensor(self._rows, device=device),
            labels=Labels(*(tensor.to(device) for tensor in labels)),
        )


def _inputs(example: Example) -> list[int]:
    return [*example.context, *example.reply[:-1]]
