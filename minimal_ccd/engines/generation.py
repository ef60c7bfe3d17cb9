"""The fast engine's `decode.generate`: many rows at once, over their shared prefixes.

The keys and values of a group of rows stand in one pool, and each prompt keeps the list of its own.
A step is one forward pass, with one new token for each prompt that is still going.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from minimal_ccd import decode
from minimal_ccd.decode import LastToken
from minimal_ccd.engines import fast
from minimal_ccd.engines.sequences import Contexts
from minimal_ccd.model.device import is_out_of_memory
from minimal_ccd.model.transformer import KVCache, Transformer
from minimal_ccd.prompt import Ids, shared_length

Steps = list[tuple[int, float, float]]  # Each token with its α and β.


class _Branch(NamedTuple):
    """One context of one row."""

    keys: list[int]  # Its tokens' places in the pool.
    last: LastToken


@torch.inference_mode()
def generate(
    model: Transformer,
    jobs: Sequence[Contexts],
    stop_ids: Collection[int],
    max_tokens: int,
    pool_size: int | None = None,
) -> Iterator[dict[Contexts, Steps]]:
    """Yields the steps of a group of rows at a time. `pool_size` is in tokens."""
    waiting = sorted(jobs, key=lambda job: [prompt.token_ids for prompt in job.prompts])
    size, first = pool_size or fast.pool_size(model), 0
    while first < len(waiting):
        group = waiting[first : first + _count_that_fit(waiting[first:], size, max_tokens)]
        try:
            steps = _generate_group(model, group, stop_ids, max_tokens)
        except (RuntimeError, MemoryError) as error:
            if len(group) == 1 or not is_out_of_memory(error):
                raise
            size //= 2
            continue
        first += len(group)
        yield dict(zip(group, steps, strict=True))


def _count_that_fit(jobs: Sequence[Contexts], size: int, max_tokens: int) -> int:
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


def _generate_group(
    model: Transformer, jobs: Sequence[Contexts], stop_ids: Collection[int], max_tokens: int
) -> list[Steps]:
    pool, ends = _prefill(model, {prompt.token_ids for job in jobs for prompt in job.prompts})
    going = {n: [ends[prompt.token_ids] for prompt in job.prompts] for n, job in enumerate(jobs)}
    steps: list[Steps] = [[] for _ in jobs]
    while going:
        prompts = [prompt for n in going for prompt in jobs[n].prompts]
        lasts = [branch.last for own in going.values() for branch in own]
        logits, shares = decode.logits_and_shares(model, prompts, lasts)
        for n, part in _parts(going).items():
            fused = jobs[n].fusion(logits[part], shares[part])
            token = int(fused.logits.argmax())
            steps[n].append((token, float(fused.alpha), float(fused.beta)))
            if token in stop_ids or len(steps[n]) == max_tokens:
                del going[n]
        if going:
            tokens = [steps[n][-1][0] for n, own in going.items() for _ in own]
            pool, grown = _step(model, pool, [b for own in going.values() for b in own], tokens)
            going = {n: grown[part] for n, part in _parts(going).items()}
    return steps


def _parts(going: dict[int, list[_Branch]]) -> dict[int, slice]:
    """Where each row's branches stand among all of them."""
    bounds = pairwise(accumulate(map(len, going.values()), initial=0))
    return {n: slice(*each) for n, each in zip(going, bounds, strict=True)}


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
) -> tuple[KVCache, list[_Branch]]:
    size, rows = pool.positions.shape[1], range(len(branches))
    keys = [[*branch.keys, size + row] for row, branch in enumerate(branches)]
    visible = torch.zeros(len(branches), size + len(branches), dtype=torch.bool)
    for row, own in enumerate(keys):
        visible[row, own] = True
    positions = [len(branch.keys) for branch in branches]
    lasts, pool = fast.run(model, tokens, positions, visible, rows, keys, pool)
    return pool, list(map(_Branch, keys, lasts))
