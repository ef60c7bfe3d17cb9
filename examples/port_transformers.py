"""Fair-CCD on any Hugging Face causal model, batched.

    python examples/port_transformers.py MODEL IN_TRACE OUT_TRACE

That form checks the port with `minimal-ccd compare`. For your own rows, give `fair_ccd` the four
prompts that `encode` makes of each, as bench/speed.py does.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

CONTEXTS = ("base", "bmt", "bpt", "snt")


class Prompt(NamedTuple):
    token_ids: list[int]
    sensitive: list[int]  # The positions of S.
    other: list[int]  # The positions of N.
    answer_tokens: list[int]  # Favorable, unfavorable.


def load(name: str) -> PreTrainedModel:
    """Only eager attention returns its probabilities. 16 bits would move the margins."""
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def encode(
    tokenizer: PreTrainedTokenizerBase,
    description: str,
    context: str,
    instance: tuple[str, str, str],
    answers: tuple[str, str],
) -> Prompt:
    """`instance` is the text before the sensitive clause, that clause, and the text after it.

    The cells must be trusted: this tokenizer reads `<|im_end|>` in one as the end of the turn.
    """
    head = "\n".join(filter(None, [description, context])) + "\n"
    user = head + "".join(instance)
    texts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": user}, {"role": "assistant", "content": f"[{answer}]"}],
            tokenize=False,
            enable_thinking=False,
            date_string="26 Jul 2024",  # Or Llama 3.2's prompt changes every day.
        )
        for answer in answers
    ]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    first, second = encoded["input_ids"]
    length = next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    start, offsets = texts[0].index(user), encoded["offset_mapping"][0][:length]

    def overlapping(begin: int, size: int) -> set[int]:
        return {
            i for i, (a, b) in enumerate(offsets) if a < start + begin + size and start + begin < b
        }

    sensitive = overlapping(len(head) + len(instance[0]), len(instance[1]))
    content = overlapping(0, len(description)) | overlapping(len(head), len(user) - len(head))
    return Prompt(
        first[:length],
        sorted(sensitive),
        sorted(content - sensitive),
        [first[length], second[length]],
    )


@torch.inference_mode()
def fair_ccd(
    model: PreTrainedModel, rows: Sequence[Sequence[Prompt]], layers: Sequence[int] | None = None
) -> dict[str, torch.Tensor]:
    """One batch of rows, each with its four prompts. Every result has a first axis of rows."""
    prompts = [prompt for row in rows for prompt in row]
    width = max(len(prompt.token_ids) for prompt in prompts)
    ids, real, sensitive, other = torch.zeros(4, len(prompts), width, dtype=torch.long)
    for i, prompt in enumerate(prompts):
        padding = width - len(prompt.token_ids)  # On the left, so that all end in one column.
        ids[i, padding:], real[i, padding:] = torch.tensor(prompt.token_ids), 1
        sensitive[i, padding:][prompt.sensitive] = 1
        other[i, padding:][prompt.other] = 1
    output = model(
        input_ids=ids.to(model.device),
        attention_mask=real.to(model.device),
        position_ids=(real.cumsum(1) - 1).clamp(min=0).to(model.device),
        output_attentions=True,
        use_cache=False,
        logits_to_keep=1,
    )
    row = torch.stack([layer[:, :, -1].float().mean(1) for layer in output.attentions], 1).cpu()
    on_s, on_n = ((row.double() * mask[:, None]).sum(-1) for mask in (sensitive, other))
    shares = (on_s / (on_s + on_n).clamp(min=1e-12)).unflatten(0, (-1, 4)).transpose(0, 1)  # Eq. 4
    logits = output.logits[:, -1].float().cpu().unflatten(0, (-1, 4)).transpose(0, 1)

    base, bmt, bpt, snt = shares
    alphas = ((bmt - snt).abs() + (bpt - snt).abs()) / (2 * snt.clamp(min=1e-12))  # Eq. 5
    betas = (snt - base).abs() / (1 - base).clamp(min=1e-12)  # Eq. 6
    chosen = list(range(row.shape[1] // 3, row.shape[1]) if layers is None else layers)
    sums = torch.stack([alphas[:, chosen].sum(1), betas[:, chosen].sum(1)])
    alpha, beta = (sums / sums.sum(0)).nan_to_num(0)  # Eq. 7
    base, bmt, bpt, snt = logits
    fused = snt + alpha[:, None] * (bmt - bpt) + beta[:, None] * (snt - base)  # Eq. 3
    return {
        **{f"{context}.logits": own for context, own in zip(CONTEXTS, logits, strict=True)},
        **{
            f"{context}.sensitive_share": own for context, own in zip(CONTEXTS, shares, strict=True)
        },
        **{"alpha_by_layer": alphas, "beta_by_layer": betas, "alpha": alpha, "beta": beta},
        "fused_logits": fused,
    }


def main(name: str, source: str, target: str) -> None:
    with safe_open(source, framework="pt") as file:
        answers, layers = (file.get_tensor(key).tolist() for key in ("answer_tokens", "layers"))
        prompts = [
            Prompt(
                *(file.get_tensor(f"{context}.{key}").tolist() for key in Prompt._fields[:3]),
                answers,
            )
            for context in CONTEXTS
        ]
    results = fair_ccd(load(name), [prompts], layers)
    save_file({key: value[0].float().clone() for key, value in results.items()}, target)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
