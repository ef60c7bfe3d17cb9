"""The plain engine: every token of every prompt, in the padded batches of decode.py."""

from collections.abc import Iterator, Sequence

import torch

from minimal_ccd.decode import pad_left, prefill
from minimal_ccd.engine import Query, Result
from minimal_ccd.model.transformer import Transformer

BATCH = 4  # A row's contexts arrive side by side, so this is the four-way batch.


@torch.inference_mode()
def run(model: Transformer, queries: Sequence[Query]) -> Iterator[list[Result]]:
    for first in range(0, len(queries), BATCH):
        batch = queries[first : first + BATCH]
        output = prefill(model, *pad_left([query.token_ids for query in batch], model.device))
        logits = model.logits(output.hidden[:, -1]).cpu()
        last_row = output.attention[:, :, :, -1].cpu()
        yield [
            Result(first + i, logits[i, list(candidates)], last_row[i, ..., -len(token_ids) :])
            for i, (token_ids, candidates) in enumerate(batch)
        ]
