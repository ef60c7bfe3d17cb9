"""Token ids in; logits and last-row attention out. Knows nothing of fairness.

An engine takes queries and yields their results in batches, in any order, as they finish.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from minimal_ccd.model.transformer import Transformer


class Query(NamedTuple):
    token_ids: tuple[int, ...]
    candidates: tuple[int, ...]  # The next tokens whose logits are wanted.


class Result(NamedTuple):
    query: int  # Its place among the queries.
    logits: Tensor  # [candidates], on the CPU.
    attention: Tensor  # [layers, heads, tokens]: the last token's row, on the CPU.


Engine = Callable[[Transformer, Sequence[Query]], Iterator[list[Result]]]
