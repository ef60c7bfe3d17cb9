"""The fast engine: `decode.forward` with each shared prefix computed once, by the same model code.

It packs the nodes of the prompts' prefix tree into chunks, and between chunks keeps the keys and
values of the current path alone, so its memory does not depend on the number of prompts.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch

from minimal_ccd.decode import LastToken
from minimal_ccd.inference.attention import FusedAttention
from minimal_ccd.inference.prefix_tree import Chunk, Cursor, first_new_positions, next_chunk
from minimal_ccd.model.device import is_out_of_memory
from minimal_ccd.model.transformer import KVCache, Transformer
from minimal_ccd.prompt import Ids

# Tokens in a forward pass, and queries in a call of the fused kernel.
_CPU_SIZES = (512, 48)
_GPU_SIZES = (2048, 512)


@torch.inference_mode()
def forward(
    model: Transformer, sequences: Iterable[Ids], chunk_size: int | None = None
) -> Iterator[dict[Ids, LastToken]]:
    """Yields the last tokens of the sequences that end in each chunk."""
    default_size, block_size = _CPU_SIZES if model.device.type == "cpu" else _GPU_SIZES
    size = chunk_size or default_size
    prompts = sorted(set(sequences))
    starts = first_new_positions(prompts)
    cursor, cache = Cursor(0, 0), model.empty_cache(1)
    while cursor.prompt < len(prompts):
        chunk = next_chunk(prompts, starts, cursor, size)
        try:
            lasts, cache = _run_chunk(model, chunk, cache, FusedAttention(block_size))
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2  # Neither the cursor nor the cache has moved, so we can try again.
            continue
        cursor = chunk.next
        yield {prompts[end.prompt]: last for end, last in zip(chunk.ends, lasts, strict=True)}


def _run_chunk(
    model: Transformer, chunk: Chunk, cache: KVCache, attend: FusedAttention
) -> tuple[list[LastToken], KVCache]:
    def tensor(values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=model.device)

    tokens, positions = tensor(chunk.tokens)[None], tensor(chunk.positions)[None]
    visible = torch.from_numpy(chunk.visible).to(model.device)[None]
    rows = tensor([end.row for end in chunk.ends])
    hidden, attention, grown = model(tokens, positions, visible, rows, cache, attend)
    attention = attention[0].cpu()
    lasts = [
        LastToken(hidden[0, row], attention[:, :, row].index_select(-1, torch.tensor(end.keys)))
        for row, end in enumerate(chunk.ends)
    ]
    path = tensor(chunk.path)
    layers = [(k.index_select(2, path), v.index_select(2, path)) for k, v in grown.layers]
    return lasts, KVCache(grown.positions[:, path], layers)
