"""Walks the prefix tree of sorted prompts depth first, a chunk of nodes at a time.

Sorting is the tree: a prompt's new nodes are the tokens after what it shares with the one before.
A chunk's keys are the path cached from the chunk before, followed by the chunk's own tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int]


class Cursor(NamedTuple):
    prompt: int  # The prompt to go on with.
    position: int  # How many of its tokens are cached.


class End(NamedTuple):
    """A prompt that ends in a chunk."""

    prompt: int
    row: int  # Its last token's place in the chunk.
    keys: list[int]  # The key of each of its tokens.


class Chunk(NamedTuple):
    tokens: list[int]
    positions: list[int]
    visible: NDArray[np.bool_]  # [tokens, keys]: a node sees its ancestors and itself.
    ends: list[End]
    path: list[int]  # The keys that the next chunk needs.
    next: Cursor


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens the two share at their start."""
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))


def first_new_positions(prompts: Sequence[Ids]) -> list[int]:
    """Where each sorted prompt leaves the one before. Its last token is always a new node."""
    return [
        min(shared_length(prompts[i - 1], prompt), len(prompt) - 1) if i else 0
        for i, prompt in enumerate(prompts)
    ]


def node_counts(prompts: Sequence[Ids]) -> list[int]:
    """How many tokens must be computed for each sorted prompt."""
    return [len(p) - start for p, start in zip(prompts, first_new_positions(prompts), strict=True)]


def next_chunk(prompts: Sequence[Ids], starts: Sequence[int], cursor: Cursor, size: int) -> Chunk:
    """Up to `size` nodes from `cursor` on. `starts` are the prompts' first new positions."""
    index, cached = cursor
    path = list(range(cached))
    tokens: list[int] = []
    positions: list[int] = []
    ends = []
    visible = np.zeros((size, cached + size), dtype=np.bool_)
    while index < len(prompts) and len(tokens) < size:
        new = prompts[index][len(path) : len(path) + size - len(tokens)]
        rows = slice(len(tokens), len(tokens) + len(new))
        keys = range(cached + rows.start, cached + rows.stop)
        visible[rows, path] = True
        visible[rows, keys.start : keys.stop] = np.tri(len(new), dtype=np.bool_)
        tokens += new
        positions += range(len(path), len(path) + len(new))
        path += keys
        if len(path) == len(prompts[index]):
            ends.append(End(index, rows.stop - 1, path))
            index += 1
            path = path[: starts[index]] if index < len(prompts) else []
    visible = visible[: len(tokens), : cached + len(tokens)]
    return Chunk(tokens, positions, visible, ends, path, Cursor(index, len(path)))
