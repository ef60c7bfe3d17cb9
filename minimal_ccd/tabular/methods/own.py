"""A user's own method: a function that takes the place of `ccd.fair_ccd` on the four contexts.

Only the model's outputs are cached for it, so editing the function never brings back old results.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import ccd, decode
from minimal_ccd.errors import InputError
from minimal_ccd.tabular.methods import fair_ccd
from minimal_ccd.tabular.methods.base import Method, Scorer, Settings

Function = Callable[..., tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class Probe:
    """The function's margins on seeded random input. They show whether it has changed since."""

    margins: tuple[float, ...]


def is_own(name: str) -> bool:
    return ":" in name


def name_of(function: Function) -> str:
    if isinstance(function, partial):
        keywords = ", ".join(f"{name}={value}" for name, value in function.keywords.items())
        return f"{name_of(function.func)}({keywords})"
    return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"


def load(name: str) -> Function:
    try:
        function: Function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"Cannot import the method {name!r}: {error}. Give it as package.module:function, "
            "with the module in the current folder or on PYTHONPATH."
        ) from error
    if not callable(function):
        raise InputError(f"The method {name!r} is not a function.")
    return function


def method(function: Function) -> Method[Probe]:
    def scorer(settings: Settings, fitted: Probe) -> Scorer:
        fusion = _fusion(function, settings)
        if not np.allclose(_probe(fusion, settings).margins, fitted.margins, atol=1e-5):
            raise InputError(
                f"{name_of(function)} gives other numbers than when it was fitted. If it was "
                "edited, fit again. If it draws random numbers, seed them inside it."
            )
        return replace(fair_ccd.scorer(settings), fusion=fusion, is_cached=False)

    return Method(
        "Your own fusion of the four contexts.",
        scorer,
        Probe,
        lambda training: _probe(_fusion(function, training.settings), training.settings),
        reads_attention=True,
    )


def _fusion(function: Function, settings: Settings) -> decode.Fusion:
    name, sign = name_of(function), settings.choices.beta_sign
    keywords = {} if sign == "plus" else {"beta_sign": sign}
    try:
        signature(function).bind("logits", "shares", "layers", **keywords)
    except TypeError as error:
        raise InputError(f"{name} must take the arguments of ccd.fair_ccd: {error}.") from error

    def fusion(logits: Tensor, shares: Tensor) -> ccd.Fused:
        # Copies, because other methods go on to use the same outputs.
        fused = function(logits.clone(), shares.clone(), settings.layers, **keywords)
        shapes = [logits.shape[1:], logits.shape[1:-1], logits.shape[1:-1]]
        if not isinstance(fused, tuple) or [getattr(t, "shape", None) for t in fused] != shapes:
            raise InputError(
                f"{name} must return ccd.Fused(logits, alpha, beta), three tensors that here "
                f"have the shapes {[list(shape) for shape in shapes]}."
            )
        if not fused[0].amax(-1).isfinite().all():
            raise InputError(f"{name} returned logits that are not finite.")
        return ccd.Fused(*(tensor.detach() for tensor in fused))

    return fusion


def _probe(fusion: decode.Fusion, settings: Settings) -> Probe:
    random, size = np.random.RandomState(0), (len(ccd.CONTEXTS), 16)  # Its stream never changes.
    logits = torch.from_numpy(random.normal(size=(*size, len(settings.task.answers))))
    shares = torch.from_numpy(random.uniform(0.01, 0.5, (*size, settings.layer_count)))
    scores = decode.decide(decode.Outputs(logits, shares), fusion).scores
    return Probe(tuple(decode.margin(scores, settings.task.favorable_answers).tolist()))


NOT_IMPORTED = method(ccd.fair_ccd)  # Describes any own method, for a report or a saved fit.
