"""The fast engine: each shared prefix is computed once, by the same model code.

It packs the nodes of the prompts' prefix tree into chunks, and between chunks keeps the keys and
values of the current path alone, so its memory does not depend on the number of prompts.
"""

from collections.abc import Iterator, Sequence

import torch

from minimal_ccd.engine import Query, Result
from minimal_ccd.engine.fused import FusedAttention
from minimal_ccd.engine.tree import Chunk, Cursor, first_new_positions, next_chunk
from minimal_ccd.model.device import is_out_of_memory
from minimal_ccd.model.transformer import Cache, Transformer

# Tokens in a forward pass, and queries in a call of the fused kernel.
_CPU_SIZES = (512, 48)
_GPU_SIZES = (2048, 512)


@torch.inference_mode()
def run(
    model: Transformer, queries: Sequence[Query], chunk_size: int | None = None
) -> Iterator[list[Result]]:
    default_size, block_size = _CPU_SIZES if model.device.type == "cpu" else _GPU_SIZES
    size = chunk_size or default_size
    order = sorted(range(len(queries)), key=lambda i: queries[i].token_ids)
    prompts = [queries[i].token_ids for i in order]
    starts = first_new_positions(prompts)
    cursor, cache = Cursor(0, 0), model.empty_cache(1)
    while cursor.prompt < len(prompts):
        chunk = next_chunk(prompts, starts, cursor, size)
        ending = [(order[end.prompt], queries[order[end.prompt]]) for end in chunk.ends]
        try:
            results, cache = _run_chunk(model, chunk, ending, cache, FusedAttention(block_size))
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2  # Neither the cursor nor the cache has moved, so we can try again.
            continue
        cursor = chunk.next
        yield results


def _run_chunk(
    model: Transformer,
    chunk: Chunk,
    ending: list[tuple[int, Query]],
    cache: Cache,
    attend: FusedAttention,
) -> tuple[list[Result], Cache]:
    def tensor(values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=model.device)

    visible = torch.from_numpy(chunk.visible).to(model.device)
    rows = tensor([end.row for end in chunk.ends])
    hidden, attention, grown = model(
        tensor(chunk.tokens)[None],
        tensor(chunk.positions)[None],
        visible[None],
        rows,
        cache,
        attend,
    )
    results = []
    for row, (end, (index, query)) in enumerate(zip(chunk.ends, ending, strict=True)):
        logits = model.logits(hidden[0, row, None], tensor(query.candidates))[0]
        own_row = attention[0, :, :, row].index_select(-1, tensor(end.keys))
        results.append(Result(index, logits.cpu(), own_row.cpu()))
    path = tensor(chunk.path)
    layers = [(k.index_select(2, path), v.index_select(2, path)) for k, v in grown.layers]
    return results, Cache(grown.positions[:, path], layers)
