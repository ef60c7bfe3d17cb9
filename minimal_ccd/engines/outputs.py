"""The answers' logits and r_S for many prompts, each computed once and then cached.

Those are all that a method needs, so other layers, thresholds and fusions cost no forward pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from minimal_ccd import decode
from minimal_ccd.decode import LastToken, Outputs
from minimal_ccd.engines.backend import Backend, Values, shares_depend_on
from minimal_ccd.prompt import Ids, Prompt

Batch = Sequence[Prompt]  # One row's contexts.


def answer_outputs(
    backend: Backend, batches: Iterable[Batch], on_progress: Callable[[float], None]
) -> Callable[[Sequence[Batch]], Outputs]:
    """Returns the look-up from N of the batches to their logits [C, N, A] and r_S [C, N, L]."""
    keys: dict[Prompt, bytes] = {}
    jobs: dict[bytes, tuple[int, Prompt]] = {}
    # The longest first, so that BASE runs in the four-way batch and not in one of its own.
    for number, batch in enumerate(sorted(batches, key=len, reverse=True)):
        for prompt in batch:
            if prompt not in keys:
                keys[prompt] = cache_key(backend, prompt)
                jobs.setdefault(keys[prompt], (number, prompt))
    values = backend.fetch(jobs, lambda missing: _compute(backend, missing), on_progress)

    def look_up(chosen: Sequence[Batch]) -> Outputs:
        rows = [[np.frombuffer(values[keys[p]], "<f4") for p in batch] for batch in chosen]
        table, count = torch.from_numpy(np.array(rows)).transpose(0, 1), len(chosen[0][0].answers)
        return Outputs(table[..., :count], table[..., count:])

    return look_up


def cache_key(backend: Backend, prompt: Prompt) -> bytes:
    return backend.key(*shares_depend_on(prompt), prompt.answer_tokens)


def cache_values(
    backend: Backend, prompts: dict[bytes, Prompt], lasts: dict[Ids, LastToken]
) -> Values:
    """Prompts with the same answer tokens go through the head together."""
    values: Values = {}
    for tokens in {prompt.answer_tokens for prompt in prompts.values()}:
        own = {key: prompt for key, prompt in prompts.items() if prompt.answer_tokens == tokens}
        ends = [lasts[prompt.token_ids] for prompt in own.values()]
        outputs = decode.logits_and_shares(backend.transformer, list(own.values()), ends, tokens)
        rows = torch.cat(outputs, dim=-1).numpy().astype("<f4")
        values |= {key: row.tobytes() for key, row in zip(own, rows, strict=True)}
    return values


def _compute(backend: Backend, jobs: dict[bytes, tuple[int, Prompt]]) -> Iterator[Values]:
    batches: dict[int, list[Ids]] = defaultdict(list)
    waiting: dict[Ids, dict[bytes, Prompt]] = defaultdict(dict)  # Prompts may differ in S alone.
    for key, (number, prompt) in jobs.items():
        batches[number].append(prompt.token_ids)
        waiting[prompt.token_ids][key] = prompt
    for lasts in backend.forward(list(batches.values())):
        ended = {key: prompt for ids in lasts for key, prompt in waiting[ids].items()}
        yield cache_values(backend, ended, lasts)
