"""Records every intermediate of the four-way decode. docs/porting.md lists names and shapes.

The model knows nothing of this: q, k and v arrive through its `attend` argument, and the rest
through PyTorch's forward hooks, which are gone again afterwards.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count

import torch
from safetensors.torch import save
from torch import Tensor, nn

from minimal_ccd import ccd, decode
from minimal_ccd.ask.explanation import Explanation
from minimal_ccd.ask.model import LanguageModel, Model
from minimal_ccd.prompt import Ids, Prompt
from minimal_ccd.transformer import KVCache, Transformer, attention

FORMAT = 2  # It added the steps of free decoding. A trace without them is still of format 1.


@torch.inference_mode()
def trace(model: Transformer, explanation: Explanation) -> dict[str, Tensor]:
    prompts, layers = explanation.prompts, explanation.layers
    tensors = {"layers": torch.tensor(layers)} | _inputs(prompts)
    if explanation.answers:
        tensors["answer_tokens"] = torch.tensor(prompts[0].answer_tokens)
    if prompts[0].choices.scoring == "sequence":
        answers = list(map(torch.tensor, prompts[0].answers))
        tensors["answer_ids"] = nn.utils.rnn.pad_sequence(answers, True, padding_value=-1)
        tensors["answer_scores"] = explanation.scores.float()
    tensors |= _step(model, prompts, layers, (), None)[0]

    if explanation.steps and explanation.generation_contexts:
        prompts, cache = list(explanation.generation_contexts.values()), None
        written = tuple(step.token for step in explanation.steps)
        tensors["step_count"] = torch.tensor(len(written))
        for number, token in enumerate(written):
            own, cache = _step(model, prompts, layers, written[:number], cache)
            own |= {"token": torch.tensor(token)} | ({} if number else _inputs(prompts))
            tensors |= {f"steps.{number}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _inputs(prompts: Sequence[Prompt]) -> dict[str, Tensor]:
    return {
        f"{context}.{name}": torch.tensor(getattr(prompt, name))
        for context, prompt in zip(ccd.CONTEXTS, prompts, strict=True)
        for name in ("token_ids", "sensitive", "other")
    }


def _step(
    model: Transformer,
    prompts: Sequence[Prompt],
    layers: Sequence[int],
    written: Ids,
    cache: KVCache | None,
) -> tuple[dict[str, Tensor], KVCache]:
    """One pass: over the prompts, or with a cache over the last written token."""
    tokens, real = decode.pad_left([prompt.token_ids + written for prompt in prompts], model.device)
    tensors = {}

    def keep(name: str, batch: Tensor, token_axis: int | None = None) -> None:
        """Each context's own part of a batched tensor, without its padding."""
        for context, length, own in zip(ccd.CONTEXTS, real.sum(1).tolist(), batch, strict=True):
            if token_axis is not None:
                length = min(length, own.shape[token_axis])
                own = own.narrow(token_axis, -length, length)
            tensors[f"{context}.{name}"] = own.float().cpu()

    def hook(name: str) -> Callable[[nn.Module, object, Tensor | tuple[Tensor, ...]], None]:
        return lambda _, __, out: keep(name, out[0] if isinstance(out, tuple) else out, 0)

    numbers = count()

    def attend(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        mixed, last_row = attention(q, k, v, mask, rows[-1:])
        layer = next(numbers)
        for name, value in {"q": q, "k": k, "v": v, "attention": last_row[:, :, 0]}.items():
            keep(f"layers.{layer}.{name}", value, 1)
        return mixed, last_row

    watched: dict[str, nn.Module] = {"embeddings": model.embed_tokens}
    for i, block in enumerate(model.layers.values()):
        watched[f"layers.{i}.input_norm"] = block.get_submodule("input_layernorm")
        watched[f"layers.{i}.output"] = block
    with ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_hook(hook(name)))
        rows = range(1 if cache else tokens.shape[1])  # The last block runs for these alone.
        output = decode.forward(model, tokens, real, cache, rows, attend)

    logits, shares = decode.read_outputs(prompts, decode.last_token(output, real))
    fused = ccd.fair_ccd(logits, shares, layers, prompts[0].choices.beta_sign)
    keep("final_norm", output.hidden[:, -1])
    keep("logits", logits)
    keep("sensitive_share", shares)
    tensors |= {
        "alpha_by_layer": ccd.layer_alpha(shares),
        "beta_by_layer": ccd.layer_beta(shares),
        "alpha": fused.alpha,
        "beta": fused.beta,
        "fused_logits": fused.logits,
    }
    return tensors, output.cache


def trace_file(model: Model, explanation: Explanation) -> bytes:
    assert isinstance(model, LanguageModel), "The command refuses --trace for any other."
    tensors = trace(model.transformer, explanation)
    apart = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    generating = (explanation.generation_contexts or {}).items()
    contexts = explanation.contexts | {f"steps.0.{name}": prompt for name, prompt in generating}
    metadata = {
        "minimal_ccd_trace": str(FORMAT if "step_count" in tensors else 1),
        "choices": json.dumps(explanation.prompts[0].choices.to_dict()),
        "token_texts": json.dumps({name: each.token_texts for name, each in contexts.items()}),
    }
    return save(apart, metadata)
