"""Refuses input that a model cannot take, and output that means nothing."""

from collections.abc import Sequence

from torch import Tensor

from ..errors import InputError
from .config import Config


def check_tokens(config: Config, ids: Sequence[int], whose: str, room: int = 0) -> None:
    """`room` is how many tokens will follow these."""
    if len(ids) + room > config.max_position_embeddings:
        raise InputError(
            f"{whose} needs {len(ids) + room:,} tokens, and the model's context holds "
            f"{config.max_position_embeddings:,}. We never cut a prompt off, so shorten it."
        )
    if max(ids) >= config.vocab_size:
        raise InputError(
            f"The tokenizer gives the id {max(ids)}, which is past the model's vocabulary. "
            "The tokenizer and the weights must come from the same model."
        )


def check_finite(logits: Tensor) -> Tensor:
    if not logits.sum().isfinite():
        raise InputError(
            "The model's output is not finite. Use --dtype float32. If that is already in use, "
            "the weights are damaged."
        )
    return logits
