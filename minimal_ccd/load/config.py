"""Reads config.json into the few numbers that the block needs.

All that differs between families is settled here, so the transformer never asks which one it is.
Absent keys take the defaults of transformers.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..transformer import Config, Llama3Scaling
from .errors import InputError, refusing

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2000000.0,
        "sliding_window": None,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
    "mllama": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38],
    },
}
_MLLAMA_EXTRA_EMBEDDINGS = 8  # The image token and its spares, which the head never predicts.


def parse_config(raw: Mapping[str, Any]) -> Config:
    """Accepts the spellings of transformers 4 and 5, and refuses what the block cannot run."""
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise InputError(
            f"The model type {family!r} is not supported. Use one of: {', '.join(_DEFAULTS)}. "
            "For any other, use --engine transformers or from_transformers."
        )
    if raw.get("quantization_config"):
        raise InputError(
            "The checkpoint is quantized (config.json has a quantization_config). "
            "Use the model's unquantized release, or --engine transformers."
        )
    faults = TypeError, ValueError, AttributeError, LookupError, ZeroDivisionError
    with refusing("config.json is invalid", "Restore the model's own file.", *faults):
        text = raw["text_config"] if family == "mllama" else raw
        return _parse(family, {**_DEFAULTS[family], **text})


def _parse(family: str, raw: dict[str, Any]) -> Config:
    def count(key: str, default: int | None = None) -> int:
        value = default if default and raw.get(key) is None else raw[key]
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} must be a positive whole number, not {value!r}")
        return value

    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"The activation {raw['hidden_act']!r} is not supported; only silu is.")
    heads = count("num_attention_heads")
    skipped = raw["cross_attention_layers"] if family == "mllama" else ()
    layer_ids = tuple(i for i in range(count("num_hidden_layers")) if i not in skipped)
    attention_bias = family in ("llama", "qwen3", "smollm3") and bool(raw.get("attention_bias"))
    extra_embeddings = _MLLAMA_EXTRA_EMBEDDINGS if family == "mllama" else 0
    theta, scaling = _rope(raw)
    return Config(
        vocab_size=count("vocab_size"),
        embedding_rows=count("vocab_size") + extra_embeddings,
        hidden_size=count("hidden_size"),
        intermediate_size=count("intermediate_size"),
        num_hidden_layers=count("num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=count("num_key_value_heads", heads),
        head_dim=count("head_dim", count("hidden_size") // heads),
        max_position_embeddings=count("max_position_embeddings"),
        rms_norm_eps=float(raw.get("rms_norm_eps", 1e-6)),
        rope_theta=theta,
        rope_scaling=scaling,
        skipped_layer_ids=tuple(skipped),
        windows=tuple(_window(family, raw, layer) for layer in layer_ids),
        qkv_bias=attention_bias or family == "qwen2",  # No key of Qwen2's config says so.
        o_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3") and bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tie_word_embeddings=bool(raw.get("tie_word_embeddings")),
        layer_ids_without_rope=tuple(i for i in layer_ids if not _uses_rope(family, raw, i)),
    )


def _rope(raw: dict[str, Any]) -> tuple[float, Llama3Scaling | None]:
    rope = raw | (raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    theta = float(rope.get("rope_theta", 10000.0))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise InputError("RoPE on part of a head (partial_rotary_factor) is not supported.")
    if kind == "default":
        return theta, None
    if kind == "llama3":
        return theta, Llama3Scaling(*(float(rope[key.name]) for key in fields(Llama3Scaling)))
    raise InputError(
        f"The RoPE type {kind!r} is not supported. Use a model with default or llama3."
    )


def _uses_rope(family: str, raw: dict[str, Any], layer: int) -> bool:
    if family != "smollm3":
        return True
    if flags := raw.get("no_rope_layers"):  # Despite the key's name, 1 means that it does.
        return bool(flags[layer])
    return bool((layer + 1) % raw["no_rope_layer_interval"])


def _window(family: str, raw: dict[str, Any], layer: int) -> int | None:
    is_switched_on = family in ("qwen2", "qwen3", "smollm3") and raw.get("use_sliding_window")
    if not (family == "mistral" or is_switched_on):
        return None
    if kinds := raw.get("layer_types"):
        if len(kinds) != raw["num_hidden_layers"]:
            raise ValueError("layer_types must have one entry for each layer")
        slides = kinds[layer] == "sliding_attention"
    elif family == "smollm3":
        slides = not _uses_rope(family, raw, layer)
    else:
        slides = family == "mistral" or layer >= raw.get("max_window_layers", 28)
    return int(raw["sliding_window"]) if slides and raw["sliding_window"] else None
