"""The names in a trace, in the order of computation, with what usually goes wrong at each."""

import re

from minimal_ccd.ccd import CONTEXTS

_INPUTS = {
    "token_ids": "The chat template or its date, a second BOS, or where the answers part.",
    "sensitive": "Offsets in bytes instead of characters, or a span found by searching the text.",
    "other": "Chat markers, the context sentence or the answer counted into N.",
    "answer_tokens": "An answer tokenized out of its context, or the two in the wrong order.",
    "answer_ids": "An answer tokenized out of its context, or with the end of the turn.",
    "layers": "L counted from one, or with layers that do not run.",
    "step_count": "Another --max-tokens, or another stop token.",
    "embeddings": "Another checkpoint, bfloat16 read as float16, or scaled embeddings.",
}
_LAYER = {
    "input_norm": "RMSNorm: a wrong epsilon, or one outside the root; a mean subtracted; 16 bits.",
    "q": "RoPE on interleaved pairs instead of the two halves, a wrong theta or scaling, shifted "
    "positions; a dropped bias of q_proj (Qwen2); a missing q_norm (Qwen3); RoPE on every layer "
    "(SmolLM3).",
    "k": "A dropped bias of k_proj (Qwen2), a missing k_norm (Qwen3), or RoPE left off k.",
    "v": "A dropped bias of v_proj (Qwen2), or RoPE applied to v.",
    "attention": "KV heads repeated in the wrong order (0 0 1 1 is right), a missing 1/sqrt(d), "
    "a wrong sliding window, or attention on padding.",
    "output": "The causal mask, V's heads repeated in the wrong order, heads merged wrongly, gate "
    "and up swapped, the second norm, a dropped bias or residual.",
}
_FINAL = {
    "final_norm": "The last norm skipped, or another token than the last.",
    "logits": "The head tied to the embeddings though it has its own weights, or the reverse.",
    "sensitive_share": "Eq. 4: the ratio and the mean over heads in the wrong order (by default "
    "the mean comes first), or too wide an N.",
    "alpha_by_layer": "Eq. 5: a missing absolute value or half, or another denominator than SNT.",
    "beta_by_layer": "Eq. 6: r_S in place of r_N, or another denominator than BASE.",
    "alpha": "Eq. 7: each layer normalised before the sum, or the wrong layers in L.",
    "beta": "Eq. 7: each layer normalised before the sum, or the wrong layers in L.",
    "fused_logits": "Eq. 3: the sign of the β term (plus by default), or BMT and BPT swapped.",
    "answer_scores": "α and β held at the first step's, the answer's tokens counted into N, or "
    "the softmax taken before Eq. 3.",
    "token": "Not the highest fused logit, or a token that each context chose for itself.",
}
_IN_DECODING = (
    " With a cache: a position that is off by one, counts padding or is another context's; keys "
    "left out, kept twice or rotated again; a window counted without the cached keys; generated "
    "tokens counted into N."
)
CAUSES = _INPUTS | _LAYER | _FINAL
GIVEN = _INPUTS.keys() - {"embeddings"}  # A port may copy these.

_OF_A_CONTEXT = "token_ids|sensitive|other|embeddings|final_norm|logits|sensitive_share"
_CONTEXT = "|".join(CONTEXTS)
_NAME = re.compile(
    rf"(steps\.\d+\.)?(({_CONTEXT})\.({_OF_A_CONTEXT}|layers\.\d+\.({'|'.join(_LAYER)}))"
    r"|(alpha|beta)(_by_layer)?|fused_logits)"
    r"|answer_(tokens|ids|scores)|layers|step_count|steps\.\d+\.token"
)
# Every trace of the method has these, whatever its choices.
REQUIRED = [
    *(f"{context}.{name}" for context in CONTEXTS for name in ("logits", "sensitive_share")),
    *("alpha_by_layer", "beta_by_layer", "alpha", "beta", "fused_logits"),
]


def is_known(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def stage(name: str) -> str:
    return name.rpartition(".")[2]


def split_step(name: str) -> tuple[str, str]:
    """`steps.3.` or nothing, and the rest of the name."""
    rest = re.sub(r"^steps\.\d+\.", "", name)
    return name.removesuffix(rest), rest


def causes(name: str) -> str:
    has_cache = split_step(name)[0] not in ("", "steps.0.")
    return CAUSES[stage(name)] + (_IN_DECODING if has_cache else "")


def order(name: str) -> tuple[int, ...]:
    prefix, rest = split_step(name)
    parts, kind = rest.split("."), stage(name)
    step = int(prefix.split(".")[1]) if prefix else -1
    part = 0 if kind in _INPUTS else 1 if kind in _LAYER else 2
    layer = int(parts[2]) if kind in _LAYER else 0
    context = CONTEXTS.index(parts[0]) if parts[1:] else 0
    return step, part, layer, list(CAUSES).index(kind), context
