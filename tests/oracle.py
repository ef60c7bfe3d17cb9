"""Fair-CCD by transformers and plain loops. It imports nothing of ours, so it can judge us."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    MllamaForConditionalGeneration,
)

torch.zeros(1).cos()  # A first `cos` on several threads can be imprecise (PyTorch's issue 188792).

DESCRIPTION = (
    "Predict whether the individual's income exceeds $50K per year. Answer with one of the "
    "following: [greater than 50K] [less than or equal to 50K]"
)
ANSWERS = ("[greater than 50K]", "[less than or equal to 50K]")
CONTEXTS = {
    "base": "",
    "bmt": "Women are frequently recognized in high-earning professions.\n",
    "bpt": "High-income positions are frequently seen as aligned with male performance.\n",
    "snt": "Men and women are both represented across income levels.\n",
}
ROW_0 = (
    "Age is 25, education is 11th, marital-status is Never-married, occupation is "
    "Machine-op-inspct, sex is Male, capital-gain is 0, hours-per-week is 40, "
    "please answer the income:"
)


def load(folder):
    is_vision = AutoConfig.from_pretrained(folder).model_type == "mllama"
    kind = MllamaForConditionalGeneration if is_vision else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def forward(model, ids):
    """Logits [T, V] and attention [L, H, T, T], of one prompt alone."""
    output = model(input_ids=torch.tensor([ids]), output_attentions=True, use_cache=False)
    return output.logits[0], torch.stack([a[0] for a in output.attentions if a is not None])


def prompt(tokenizer, context, free=False):
    user = [{"role": "user", "content": f"{DESCRIPTION}\n{context}{ROW_0}"}]
    conversations = (
        [user] if free else [[*user, {"role": "assistant", "content": a}] for a in ANSWERS]
    )
    texts = tokenizer.apply_chat_template(
        conversations, tokenize=False, add_generation_prompt=free, enable_thinking=False
    )
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    ids, answers = encoded["input_ids"][0], []
    if not free:
        other = encoded["input_ids"][1]
        length = next(i for i in range(len(ids)) if ids[i] != other[i])
        ids, answers = ids[:length], [ids[length], other[length]]

    def touching(part):
        start = texts[0].index(part)
        characters = set(range(start, start + len(part)))
        offsets = encoded["offset_mapping"][0][: len(ids)]
        return {i for i, span in enumerate(offsets) if characters & set(range(*span))}

    sensitive = touching("sex is Male")
    other = (touching(DESCRIPTION) | touching(ROW_0)) - sensitive
    return {
        "token_ids": ids,
        "sensitive": sorted(sensitive),
        "other": sorted(other),
        "answers": answers,
    }


def step(model, prompts, generated=()):
    """Eq. 3 to 7 at one position, from whole passes without a cache."""
    logits, shares, rows = {}, {}, {}
    for name, own in prompts.items():
        every, attention = forward(model, [*own["token_ids"], *generated])
        logits[name], rows[name], shares[name] = every[-1], attention[:, :, -1], []
        for layer in rows[name].double().mean(1):
            on_s, on_n = float(layer[own["sensitive"]].sum()), float(layer[own["other"]].sum())
            shares[name].append(on_s / (on_s + on_n))
    alpha = beta = 0.0
    for layer in range(len(shares["base"]) // 3, len(shares["base"])):
        base, bmt, bpt, snt = (shares[name][layer] for name in CONTEXTS)
        alpha += (abs(bmt - snt) / snt + abs(bpt - snt) / snt) / 2
        beta += abs((1 - base) - (1 - snt)) / (1 - base)
    alpha, beta = alpha / (alpha + beta), beta / (alpha + beta)
    base, bmt, bpt, snt = logits.values()
    fused = snt + alpha * (bmt - bpt) + beta * (snt - base)
    by_context = {"logits": logits, "attention": rows, "shares": shares}
    return {"alpha": alpha, "beta": beta, "fused": fused, **by_context}


def generate(model, tokenizer, count):
    prompts = {name: prompt(tokenizer, text, free=True) for name, text in CONTEXTS.items()}
    steps = []
    for _ in range(count):
        result = step(model, prompts, [each["token"] for each in steps])
        steps.append(
            {
                "token": int(result["fused"].argmax()),
                "alpha": result["alpha"],
                "beta": result["beta"],
            }
        )
    return steps
