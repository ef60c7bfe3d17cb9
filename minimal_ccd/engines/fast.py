"""The fast engine: `decode.PaddedBatch` with each shared prefix computed once, by the same block.

It packs the nodes of the prompts' prefix tree into chunks, and between chunks keeps the keys and
values of the current path alone, so its memory does not depend on the number of prompts. A chunk
costs a fixed number of copies between host and device, however many prompts end in it. The model
is one from `matmul.fast_copy`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import decode
from ..load.device import check_finite, free_memory, is_out_of_memory
from ..prompt import Ids, Prompt
from ..transformer import KVCache, Transformer
from .attention import TreeAttention, padding
from .matmul import LateHead
from .prefix_tree import Chunk, Cursor, first_new_positions, next_chunk

_LARGEST_CHUNK = 4096  # Tokens in a forward pass.
_CPU_CHUNKS = 512, 2048  # The least and the most. Each pass reads and widens every weight once.
_CPU_BYTES, _MOST_POOL_BYTES = 2**28, 2**31  # The first is what a chunk or a pool may always take.


class LastToken(NamedTuple):
    """Both stay on the device."""

    hidden: Tensor  # [D], after the final norm.
    attention: Tensor  # [L, H, T]


LastTokens = dict[Ids, LastToken]


def forward(
    model: Transformer, sequences: Iterable[Ids], chunk_size: int | None = None
) -> Iterator[LastTokens]:
    """Yields the last tokens of the sequences that end in each chunk."""
    # A loop's variable would keep a chunk's keys alive while the next chunk makes its own.
    return map(itemgetter(1), run_chunks(model, sequences, chunk_size))


def logits(model: Transformer, hidden: Sequence[Tensor], tokens: Ids | None = None) -> Tensor:
    """[N, V] on the host, or those of some tokens alone."""
    return check_finite(cast(LateHead, model.lm_head).logits(torch.stack([*hidden]), tokens).cpu())


def shares(prompts: Sequence[Prompt], lasts: Sequence[LastToken]) -> list[Tensor]:
    """Each prompt's r_S [L]. Those that Eq. 4 treats alike go through it together."""
    alike, found = defaultdict[object, list[int]](list), dict[int, Tensor]()
    for place, prompt in enumerate(prompts):
        alike[prompt.choices.heads, bool(prompt.sensitive)].append(place)
    for places in alike.values():
        own, rows = [prompts[i] for i in places], [lasts[i].attention for i in places]
        found |= zip(places, decode.sensitive_shares(own, rows), strict=True)
    return [found[place] for place in range(len(prompts))]


def run_chunks(
    model: Transformer, sequences: Iterable[Ids], size: int | None = None
) -> Iterator[tuple[Chunk, LastTokens, KVCache]]:
    """Each chunk, with the last tokens of the sequences that end in it, and all its keys."""
    size, prompts = size or chunk_size(model), sorted(set(sequences))
    starts, cursor, cache = first_new_positions(prompts), Cursor(0, 0), model.empty_cache(1)
    chunk = next_chunk(prompts, starts, cursor, size)
    while chunk.tokens:
        rows, keys = [end.row for end in chunk.ends], [end.keys for end in chunk.ends]
        visible = torch.from_numpy(chunk.visible)
        path = torch.tensor(chunk.path, dtype=torch.long, device=model.device)
        try:
            lasts, grown = run(model, chunk.tokens, chunk.positions, visible, rows, keys, cache)
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2  # Neither the cursor nor the cache has moved, so we can try again.
            chunk = next_chunk(prompts, starts, cursor, size)
            continue
        following = next_chunk(prompts, starts, chunk.next, size)  # While the device works.
        ended = (prompts[end.prompt] for end in chunk.ends)
        yield chunk, dict(zip(ended, lasts, strict=True)), grown
        layers = [(k.index_select(2, path), v.index_select(2, path)) for k, v in grown.layers]
        chunk, cursor, cache = following, chunk.next, KVCache(grown.positions[:, path], layers)
        del grown


@torch.inference_mode()  # Around `run_chunks`, it would hold on to the chunk before.
def run(
    model: Transformer,
    tokens: Sequence[int],
    positions: Sequence[int],
    visible: Tensor,
    rows: Sequence[int],
    keys: Sequence[list[int]],
    cache: KVCache,
    is_step: bool = False,
) -> tuple[list[LastToken], KVCache]:
    """One pass over some nodes of a tree. `keys` holds the path that leads to each of `rows`."""
    device = model.device

    def padded(values: Sequence[int]) -> Tensor:
        zeros = [0] * padding(len(values), device)
        return torch.tensor([*values, *zeros], dtype=torch.long, device=device)

    # Where shapes are padded, unseen keys go before, and tokens that see only themselves after.
    before, after = padding(cache.positions.shape[1], device), padding(len(tokens), device)
    mask = pad(visible, (before, after, 0, after))
    mask[len(visible) :, before + visible.shape[1] :] = torch.eye(after, dtype=torch.bool)
    attend = TreeAttention(mask, [torch.tensor(own) + before for own in keys], device, is_step)
    for block in model.blocks:
        vars(block.self_attn)["attend"] = attend
    vars(model.blocks[-1].mlp)["rows"] = wanted = padded(rows)
    inputs = padded(tokens), padded(positions), mask.to(device), wanted
    hidden, attention, grown = model(*inputs, _resized(cache, before))
    lasts = [LastToken(hidden[i], attention[:, :, i, : len(own)]) for i, own in enumerate(keys)]
    return lasts, _resized(grown, -before, -after)


def chunk_size(model: Transformer) -> int:
    """A power of two that fits in half of an accelerator's free memory, or in a CPU's share."""
    if model.device.type == "cpu":
        room, (least, most) = _CPU_BYTES, _CPU_CHUNKS
    else:
        room, least, most = free_memory(model.device) // 2, 1, _LARGEST_CHUNK
    activations = 4 * model.config.intermediate_size * model.dtype.itemsize
    fitting = room // (_cache_bytes(model) + activations)
    return 1 << (min(max(fitting, least), most).bit_length() - 1)


def pool_size(model: Transformer) -> int:
    """How many tokens' keys and values free decoding may hold. A step copies them once."""
    if model.device.type == "cpu":
        # A step also reads every weight, so a larger model needs more rows to share that among.
        share = sum(weight.nbytes for weight in model.parameters()) // 3
        return min(max(share, _CPU_BYTES), _MOST_POOL_BYTES) // _cache_bytes(model)
    return min(free_memory(model.device) // 4 // _cache_bytes(model), 8 * _LARGEST_CHUNK)


def _cache_bytes(model: Transformer) -> int:
    """Of one token."""
    heads = len(model.config.layer_ids) * model.config.num_key_value_heads
    return 2 * heads * model.config.head_dim * model.dtype.itemsize


def _resized(cache: KVCache, before: int, after: int = 0) -> KVCache:
    """With more keys at each end, or with fewer where a number is negative."""
    if not before and not after:
        return cache
    ends = (0, 0, before, after)
    layers = [(pad(k, ends), pad(v, ends)) for k, v in cache.layers]
    return KVCache(pad(cache.positions, (before, after)), layers)
