"""Sees that a run puts the method together as `decide` and `generate` do.

A run shares the reference's prompts, equations and decoding loop, but not `FourWay`, which serves
one text. So both get the same made-up model outputs, which cost no forward pass, and must agree.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from minimal_ccd import decode
from minimal_ccd.ask.api import FourWay
from minimal_ccd.ask.model import Model
from minimal_ccd.engines.backend import Backend
from minimal_ccd.load.errors import InputError
from minimal_ccd.prompt import Ids
from minimal_ccd.tabular.evaluation.margins import score, write_freely
from minimal_ccd.tabular.methods import PAPER
from minimal_ccd.tabular.methods.base import Scorer
from minimal_ccd.tabular.options import Options
from minimal_ccd.tabular.task.rows import Row


class _Noise:
    """A model whose logits and attention are random, and seeded by the tokens."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def start(self, sequences: Sequence[Ids]) -> decode.Engine:
        def engine(written: Ids) -> decode.NextToken:
            logits, rows = [], []
            for ids in (prompt + written for prompt in sequences):
                random = torch.Generator().manual_seed(hash(ids))
                logits.append(torch.randn(self.limits.vocabulary, generator=random))
                rows.append(torch.rand(self.layer_count, 2, len(ids), generator=random))
            return decode.NextToken(torch.stack(logits), rows)

        return engine


def check_same_path(model: Model, scorer: Scorer, row: Row, options: Options) -> None:
    """`scorer` is that of the paper's method."""
    noise, settings = cast(Model, _Noise(model)), scorer.settings
    question, backend = settings.question(row.values), Backend(noise, "reference")
    one = FourWay(noise, question, settings.task.templates, settings.layers, f"Row {row.number}")
    if options.decode == "free":
        count = min(3, options.max_tokens)
        [written] = write_freely(backend, PAPER, scorer, [row], count)
        ours = np.array([np.mean(written.tokens), written.alpha, written.beta])
        theirs = np.mean(one.write(count).steps, axis=0)
    else:
        scores, explained = score(backend, {PAPER: scorer}, [row], "")[PAPER], one.explain()
        ours = np.concatenate([scores.margin, scores.alpha, scores.beta])
        theirs = np.array([explained.margin, explained.alpha, explained.beta])
    if not np.allclose(ours, theirs, atol=1e-4):
        raise InputError(
            "From the same model outputs, `explain` and this run get different numbers. If you "
            "edited ask.py, a run does not follow that edit. Make it in ccd.py, prompt.py or "
            "decode.py, or give your own function with --methods."
        )
