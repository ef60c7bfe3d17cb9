"""The fast engine: `decode.PaddedBatch` with each shared prefix computed once, by the same block.

It packs the nodes of the prompts' prefix tree into chunks, and between chunks keeps the keys and
values of the current path alone, so its memory does not depend on the number of prompts. A chunk
costs a fixed number of copies between host and device, however many prompts end in it.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from minimal_ccd.engines import shapes
from minimal_ccd.engines.attention import TreeAttention
from minimal_ccd.engines.prefix_tree import Chunk, Cursor, first_new_positions, next_chunk
from minimal_ccd.load.device import free_memory, is_out_of_memory
from minimal_ccd.prompt import Ids
from minimal_ccd.transformer import KVCache, Transformer

_LARGEST_CHUNK = 4096  # Tokens in a forward pass.
_CPU_CHUNKS = 512, 2048  # The least and the most. Each pass reads and widens every weight once.
_CPU_BLOCK, _GPU_BLOCK = 64, 512  # Queries in a call of the fused kernel.
_CPU_BYTES, _MOST_POOL_BYTES = 2**28, 2**31  # The first is what a chunk or a pool may always take.


class LastToken(NamedTuple):
    hidden: Tensor  # [D]. `Transformer.logits` takes it from there, for the tokens that are wanted.
    attention: Tensor  # [L, H, T]


LastTokens = dict[Ids, LastToken]


def forward(
    model: Transformer, sequences: Iterable[Ids], chunk_size: int | None = None
) -> Iterator[LastTokens]:
    """Yields the last tokens of the sequences that end in each chunk."""
    # A loop's variable would keep a chunk's keys alive while the next chunk makes its own.
    return map(itemgetter(1), run_chunks(model, sequences, chunk_size))


def run_chunks(
    model: Transformer, sequences: Iterable[Ids], size: int | None = None
) -> Iterator[tuple[Chunk, LastTokens, KVCache]]:
    """Each chunk, with the last tokens of the sequences that end in it, and all its keys."""
    block = _CPU_BLOCK if model.device.type == "cpu" else _GPU_BLOCK
    size, prompts = size or chunk_size(model), sorted(set(sequences))
    starts = first_new_positions(prompts)
    cursor, cache = Cursor(0, 0), model.empty_cache(1)
    while cursor.prompt < len(prompts):
        chunk = next_chunk(prompts, starts, cursor, size)
        rows, keys = [end.row for end in chunk.ends], [end.keys for end in chunk.ends]
        visible = torch.from_numpy(chunk.visible)
        try:
            lasts, grown = run(
                model, chunk.tokens, chunk.positions, visible, rows, keys, cache, block
            )
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2  # Neither the cursor nor the cache has moved, so we can try again.
            continue
        ended = (prompts[end.prompt] for end in chunk.ends)
        yield chunk, dict(zip(ended, lasts, strict=True)), grown
        path = torch.tensor(chunk.path, dtype=torch.long, device=model.device)
        layers = [(k.index_select(2, path), v.index_select(2, path)) for k, v in grown.layers]
        cursor, cache = chunk.next, KVCache(grown.positions[:, path], layers)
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
    block_size: int | None = None,
) -> tuple[list[LastToken], KVCache]:
    """One pass over some nodes of a tree. `keys` holds the path that leads to each of `rows`."""

    def tensor(values: Sequence[int], zeros: int) -> Tensor:
        return torch.tensor([*values, *[0] * zeros], dtype=torch.long, device=model.device)

    width = max(map(len, keys), default=0)
    sizes = cache.positions.shape[1], len(tokens), len(rows), width
    before, after, more_rows, wider = (shapes.padding(size, model.device) for size in sizes)
    places = torch.full((len(rows) + more_rows, width + wider), -1)
    for row, own in enumerate(keys):
        places[row, : len(own)] = torch.tensor(own) + before
    hidden, attention, grown, _ = model(
        tensor(tokens, after)[None],
        tensor(positions, after)[None],
        shapes.padded_mask(visible, before, after).to(model.device)[None],
        tensor(rows, more_rows),
        shapes.resized(cache, before),
        TreeAttention(places.to(model.device), block_size),
    )
    attention = attention[0].cpu()
    lasts = [LastToken(hidden[0, i], attention[:, :, i, : len(own)]) for i, own in enumerate(keys)]
    return lasts, shapes.resized(grown, -before, -after)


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
    config = model.config
    return (
        2 * len(model.layers) * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    )
