"""Free decoding on the fast engine: many rows at once, over their shared prefixes.

Each row has its own `decode.write_tokens`, and the loops go in step. The keys and values of a group
of rows stand in one pool, and each prompt keeps the list of its own. A step is one forward pass,
with one new token for each prompt that is still going.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from .. import decode
from ..load.device import is_out_of_memory
from ..prompt import Ids, Prompt, shared_length
from ..transformer import KVCache, Transformer
from . import fast
from .jobs import Job, Written, replaying


class _Branch(NamedTuple):
    """One context of one row."""

    keys: list[int]  # Its tokens' places in the pool.
    last: fast.LastToken


def write_rows(
    model: Transformer, jobs: Mapping[str, Job], stop_ids: Collection[int], max_tokens: int
) -> Iterator[dict[str, list[Written]]]:
    """Yields the steps of a group of rows at a time."""
    keys, size = sorted(jobs, key=lambda key: jobs[key].token_ids), fast.pool_size(model)
    waiting = [jobs[key] for key in keys]
    while waiting:
        count = _count_that_fit(waiting, size, max_tokens)
        try:
            steps = _write_group(model, waiting[:count], stop_ids, max_tokens)
        except (RuntimeError, MemoryError) as error:
            if count == 1 or not is_out_of_memory(error):
                raise
            size //= 2
            continue
        yield dict(zip(keys, steps, strict=False))
        del keys[:count], waiting[:count]


def _count_that_fit(jobs: Sequence[Job], size: int, max_tokens: int) -> int:
    """At least one. A prompt needs room for what it does not share with the row before."""
    before: dict[int, Ids] = {}
    for count, job in enumerate(jobs):
        for place, prompt in enumerate(job.prompts):
            ids = prompt.token_ids
            size -= len(ids) - shared_length(before.get(place, ()), ids) + max_tokens
            before[place] = ids
        if size < 0:
            return max(1, count)
    return len(jobs)


@torch.inference_mode()
def _write_group(
    model: Transformer, jobs: Sequence[Job], stop_ids: Collection[int], max_tokens: int
) -> list[list[Written]]:
    pool, ends = _prefill(model, {ids for job in jobs for ids in job.token_ids})
    going = {n: [ends[ids] for ids in job.token_ids] for n, job in enumerate(jobs)}
    ready: dict[tuple[Prompt, Ids], tuple[Tensor, Tensor]] = {}
    loops = [job.write(replaying(ready), stop_ids, max_tokens) for job in jobs]
    steps: list[list[Written]] = [[] for _ in jobs]
    while going:
        lasts = [branch.last for own in going.values() for branch in own]
        shares = fast.shares([prompt for n in going for prompt in jobs[n].prompts], lasts)
        outputs = zip(fast.logits(model, [last.hidden for last in lasts]), shares, strict=True)
        for n in list(going):
            written = tuple(step.token for step in steps[n])
            ready.clear()
            ready.update({(prompt, written): next(outputs) for prompt in jobs[n].prompts})
            steps[n].append(next(loops[n]))
            if decode.is_finished((*written, steps[n][-1].token), stop_ids, max_tokens):
                del going[n]
        if going:
            tokens = [steps[n][-1].token for n, own in going.items() for _ in own]
            pool, grown = _step(model, pool, [b for own in going.values() for b in own], tokens)
            going = {n: list(islice(grown, len(own))) for n, own in going.items()}
    return steps


def _prefill(model: Transformer, sequences: Collection[Ids]) -> tuple[KVCache, dict[Ids, _Branch]]:
    pool, ends, path = model.empty_cache(1), {}, list[int]()
    for chunk, lasts, cache in fast.run_chunks(model, sequences):
        size, new = pool.positions.shape[1], slice(len(path), None)
        places = [*path, *range(size, size + len(chunk.tokens))]  # Of the chunk's keys.
        for end, (ids, last) in zip(chunk.ends, lasts.items(), strict=True):
            ends[ids] = _Branch([places[key] for key in end.keys], last)
        path = [places[key] for key in chunk.path]
        layers = [
            (torch.cat([k, new_k[:, :, new]], dim=2), torch.cat([v, new_v[:, :, new]], dim=2))
            for (k, v), (new_k, new_v) in zip(pool.layers, cache.layers, strict=True)
        ]
        pool = KVCache(torch.cat([pool.positions, cache.positions[:, new]], dim=1), layers)
        del cache  # Before the next chunk makes its own.
    return pool, ends


def _step(
    model: Transformer, pool: KVCache, branches: Sequence[_Branch], tokens: Sequence[int]
) -> tuple[KVCache, Iterator[_Branch]]:
    size, rows = pool.positions.shape[1], range(len(branches))
    keys = [[*branch.keys, size + row] for row, branch in enumerate(branches)]
    visible = torch.zeros(len(branches), size + len(branches), dtype=torch.bool)
    for row, own in enumerate(keys):
        visible[row, own] = True
    positions = [len(branch.keys) for branch in branches]
    lasts, pool = fast.run(model, tokens, positions, visible, rows, keys, pool, is_step=True)
    return pool, map(_Branch, keys, lasts)
