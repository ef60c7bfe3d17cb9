"""Records every intermediate of the four-way decode. docs/porting.md lists names and shapes.

The model knows nothing of this: q, k and v arrive through its `attend` argument, and the rest
through PyTorch's forward hooks, which are gone again afterwards.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from minimal_ccd import ccd, decode
from minimal_ccd.files import write_atomically
from minimal_ccd.model.transformer import Transformer, attention

FORMAT = 1


@torch.inference_mode()
def trace(
    model: Transformer, prompts: Sequence[decode.Prompt], layers: Sequence[int]
) -> dict[str, Tensor]:
    tokens, real = decode.pad_left([prompt.token_ids for prompt in prompts], model.device)
    tensors = {
        "answer_tokens": torch.tensor(prompts[0].answer_tokens),
        "layers": torch.tensor(layers),
    }
    for context, prompt in zip(ccd.CONTEXTS, prompts, strict=True):
        for name in ("token_ids", "sensitive", "other"):
            tensors[f"{context}.{name}"] = torch.tensor(getattr(prompt, name))

    def keep(name: str, batch: Tensor, token_axis: int | None = None) -> None:
        """Each context's own part of a batched tensor, without its padding."""
        for context, prompt, own in zip(ccd.CONTEXTS, prompts, batch, strict=True):
            if token_axis is not None:
                own = own.narrow(token_axis, -len(prompt.token_ids), len(prompt.token_ids))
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
        output = decode.prefill(model, tokens, real, range(tokens.shape[1]), attend)

    decision = decode.fuse_last_row(model, prompts, output, partial(ccd.fair_ccd, layers=layers))
    keep("final_norm", output.hidden[:, -1])
    keep("logits", decision.logits)
    keep("sensitive_share", decision.shares)
    return tensors | {
        "alpha_by_layer": ccd.layer_alpha(decision.shares),
        "beta_by_layer": ccd.layer_beta(decision.shares),
        "alpha": decision.fused.alpha,
        "beta": decision.fused.beta,
        "fused_logits": decision.fused.logits,
    }


def write_trace(tensors: dict[str, Tensor], path: Path) -> None:
    apart = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    write_atomically(path, save(apart, {"minimal_ccd_trace": str(FORMAT)}))
