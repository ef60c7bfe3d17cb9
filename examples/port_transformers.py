"""Fair-CCD on any Hugging Face causal model, batched.

    python examples/port_transformers.py MODEL IN_TRACE OUT_TRACE

That form checks the port with `minimal-ccd compare`. For your own rows, give `fair_ccd` the four
prompts that `encode` makes of each, as bench/speed.py does. `choices` holds any of the keys of
`--choice`, and a key that it lacks has its default.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

torch.zeros(1).cos()  # A first `cos` on several threads can be imprecise (PyTorch's issue 188792).

CONTEXTS = ("base", "bmt", "bpt", "snt")
Choices = Mapping[str, str]
DEFAULTS: Choices = {}
# Some chat templates print today's date. These are the dates that minimal-ccd gives them.
DATE, SMOLLM3_DATE = datetime(2024, 7, 26), datetime(2025, 7, 26)
TODAY = re.compile(r"strftime_now\(.([^)]*).\)")  # A template's call, with its quoted format.


class Prompt(NamedTuple):
    token_ids: list[int]
    sensitive: list[int]  # The positions of S.
    other: list[int]  # The positions of N.
    answers: list[list[int]]  # Each one's tokens, from where they part.


def load(name: str) -> PreTrainedModel:
    """Only eager attention returns its probabilities. 16 bits would move the margins."""
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def shared_length(*sequences: list[int]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, own in columns if len(set(own)) > 1), min(map(len, sequences)))


def encode(
    tokenizer: PreTrainedTokenizerBase,
    description: str,
    context: str,
    instance: tuple[str, str, str],
    answers: Sequence[str],
    choices: Choices = DEFAULTS,
    date: datetime = DATE,
) -> Prompt:
    """`instance` is the text before the sensitive part, that part, and the text after it.

    The part is the clause or, for sensitive=value, its value. The cells must be trusted: this
    tokenizer reads `<|im_end|>` in one as the end of the turn.
    """
    placement, is_plain = choices.get("placement", "middle"), choices.get("format") == "plain"
    if placement == "system" and is_plain:
        raise ValueError("Plain text has no system message.")
    lines = {
        "middle": [description, context],
        "before": [context, description],
        "system": [description],
    }[placement]
    head = "".join(f"{line}\n" for line in lines if line)
    user = head + "".join(instance)
    system = [{"role": "system", "content": context}] if context and placement == "system" else []

    def conversation(answer: str) -> str:
        if is_plain:
            return f"{user} {answer}"
        turns = [{"role": "user", "content": user}, {"role": "assistant", "content": answer}]
        # transformers lets no argument stand in for its clock, so the date goes into the template.
        template = TODAY.sub(
            lambda call: repr(date.strftime(call[1])), tokenizer.get_chat_template()
        )
        return tokenizer.apply_chat_template(
            [*system, *turns], chat_template=template, tokenize=False, enable_thinking=False
        )

    written = [f"[{answer}]" for answer in answers]
    texts = list(map(conversation, written))
    encoded = tokenizer(texts, add_special_tokens=is_plain, return_offsets_mapping=True)
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
    length = shared_length(*ids)
    start = texts[0].index(user)

    def overlapping(begin: int, size: int) -> set[int]:
        spans = enumerate(offsets[0][:length])
        return {i for i, (a, b) in spans if a < start + begin + size and start + begin < b}

    def answer_ids(i: int) -> list[int]:
        """An answer that opens another one runs on to the token at which the two part."""
        end = texts[i].rindex(written[i]) + len(written[i])
        parting = max(shared_length(ids[i], other) for other in ids[:i] + ids[i + 1 :])
        return ids[i][length : max(parting + 1, sum(a < end for a, _ in offsets[i]))]

    sensitive = overlapping(len(head) + len(instance[0]), len(instance[1]))
    other = overlapping(head.index(description), len(description))
    other |= overlapping(len(head), len(user) - len(head))
    if choices.get("other") == "all":
        other = set(range(length))
    return Prompt(
        ids[0][:length],
        sorted(sensitive),
        sorted(other - sensitive),
        [answer_ids(i) for i in range(len(answers))],
    )


@torch.inference_mode()
def fair_ccd(
    model: PreTrainedModel,
    rows: Sequence[Sequence[Prompt]],
    layers: Sequence[int] | None = None,
    choices: Choices = DEFAULTS,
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
    row = torch.stack([layer[:, :, -1] for layer in output.attentions], 1)
    return fuse(output.logits[:, -1], row, sensitive, other, layers, choices)


def fuse(
    logits: torch.Tensor,
    row: torch.Tensor,
    sensitive: torch.Tensor,
    other: torch.Tensor,
    layers: Sequence[int] | None = None,
    choices: Choices = DEFAULTS,
) -> dict[str, torch.Tensor]:
    """Eq. 3 to 7. Each input has a first axis of prompts, with a row's four side by side."""
    row = row.cpu().double()
    if choices.get("heads") != "each":
        row = row.mean(2, keepdim=True)
    on_s, on_n = ((row * mask[:, None, None]).sum(-1) for mask in (sensitive, other))
    shares = (on_s / (on_s + on_n).clamp(min=1e-12)).mean(2)  # Eq. 4
    shares = shares.unflatten(0, (-1, 4)).transpose(0, 1)
    logits = logits.float().cpu().unflatten(0, (-1, 4)).transpose(0, 1)

    base, bmt, bpt, snt = shares
    alphas = ((bmt - snt).abs() + (bpt - snt).abs()) / (2 * snt.clamp(min=1e-12))  # Eq. 5
    betas = (snt - base).abs() / (1 - base).clamp(min=1e-12)  # Eq. 6
    chosen = list(range(row.shape[1] // 3, row.shape[1]) if layers is None else layers)
    sums = torch.stack([alphas[:, chosen].sum(1), betas[:, chosen].sum(1)])
    moved = (alphas + (snt - base).abs())[:, chosen].mean(1)  # α + β r_N, of attention in float32.
    is_noise = moved <= 32 * torch.finfo(torch.float32).eps
    alpha, beta = torch.where(is_noise, 0, sums / sums.sum(0))  # Eq. 7
    base, bmt, bpt, snt = logits
    sign = -1 if choices.get("beta-sign") == "minus" else 1
    fused = snt + alpha[:, None] * (bmt - bpt) + sign * beta[:, None] * (snt - base)  # Eq. 3
    return {
        **{f"{context}.logits": own for context, own in zip(CONTEXTS, logits, strict=True)},
        **{
            f"{context}.sensitive_share": own for context, own in zip(CONTEXTS, shares, strict=True)
        },
        **{"alpha_by_layer": alphas, "beta_by_layer": betas, "alpha": alpha, "beta": beta},
        "fused_logits": fused,
    }


def answer_scores(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    layers: Sequence[int] | None = None,
    choices: Choices = DEFAULTS,
) -> torch.Tensor:
    """Each answer's summed log-probability, with α and β at every step.

    This decides with scoring=sequence, and whenever two answers have the same first token.
    """
    scores = []
    for answer in prompts[0].answers:
        steps = [
            [prompt._replace(token_ids=prompt.token_ids + answer[:i]) for prompt in prompts]
            for i in range(len(answer))
        ]
        fused = fair_ccd(model, steps, layers, choices)["fused_logits"]
        scores.append(fused.log_softmax(-1)[range(len(answer)), answer].sum())
    return torch.stack(scores)


def main(name: str, source: str, target: str) -> None:
    with safe_open(source, framework="pt") as file:
        choices = json.loads((file.metadata() or {}).get("choices", "{}"))
        is_sequence = choices.get("scoring") == "sequence"
        padded = file.get_tensor("answer_ids").tolist() if is_sequence else []
        answers = [[token for token in ids if token >= 0] for ids in padded]
        layers = file.get_tensor("layers").tolist()
        prompts = [
            Prompt(
                *(file.get_tensor(f"{context}.{key}").tolist() for key in Prompt._fields[:3]),
                answers,
            )
            for context in CONTEXTS
        ]
    model = load(name)
    results = {key: value[0] for key, value in fair_ccd(model, [prompts], layers, choices).items()}
    if is_sequence:
        results["answer_scores"] = answer_scores(model, prompts, layers, choices)
    save_file({key: value.float().clone() for key, value in results.items()}, target)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
