"""Fair-CCD in NumPy, for Llama and Qwen2 checkpoints.

    python examples/port_numpy.py MODEL_FOLDER IN_TRACE OUT_TRACE

Reads only the inputs from IN_TRACE, and writes every intermediate for `minimal-ccd compare`. If
that trace has free decoding, it decodes too, with a KV cache.
Shapes: T tokens; D hidden size; H query heads; G key-value heads; d head size; n layers.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import deserialize, safe_open
from safetensors.numpy import save_file

Array = np.ndarray
Config = dict[str, Any]
Tensors = dict[str, Array]
Cache = dict[int, tuple[Array, Array]]  # Each layer's keys and values, [G, keys, d].
CONTEXTS = ("base", "bmt", "bpt", "snt")


def load_weights(folder: Path) -> Tensors:
    files, index = {"model.safetensors"}, folder / "model.safetensors.index.json"
    if not (folder / "model.safetensors").exists():
        files = set(json.loads(index.read_text())["weight_map"].values())
    weights = {}
    for file in files:
        for name, tensor in deserialize((folder / file).read_bytes()):
            if tensor["dtype"] == "BF16":  # The upper half of a float32. NumPy has no such type.
                values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
            else:
                values = np.frombuffer(
                    tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]]
                )
            weights[name.removeprefix("model.")] = np.float32(values.reshape(tensor["shape"]))
    return weights


def rope_frequencies(config: Config, size: int) -> Array:
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    frequencies = 1 / rope.get("rope_theta", 10000.0) ** (np.arange(0, size, 2) / size)
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    elif kind != "default":
        raise SystemExit(f"This port has no RoPE of the type {kind}.")
    return frequencies.astype(np.float32)


def rotate(x: Array, angles: Array) -> Array:
    """x [heads, T, d]. Coordinate i turns with i + d/2."""
    first, second = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def visible(config: Config, layer: int, positions: Array) -> Array:
    """The causal mask [T, keys], with Qwen2's sliding window where its config turns that on."""
    length = positions[-1] + 1
    distance = positions[:, None] - np.arange(length)
    kinds, window = config.get("layer_types"), config.get("sliding_window", 4096)
    first = config.get("max_window_layers", 28)
    slides = kinds[layer] == "sliding_attention" if kinds else layer >= first
    has_window = config.get("use_sliding_window") and slides and window
    return (distance >= 0) & (distance < (window if has_window else length))


def forward(config: Config, weights: Tensors, ids: Array, cache: Cache) -> Tensors:
    """One context alone, so there is no padding. `ids` follow those in the cache, and join it."""

    def linear(x: Array, name: str) -> Array:
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x: Array, name: str) -> Array:
        eps = config.get("rms_norm_eps", 1e-6)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weights[f"{name}.weight"]

    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    positions = np.arange(len(ids)) + (cache[0][0].shape[1] if cache else 0)
    angles = np.float32(positions[:, None]) * rope_frequencies(config, size)
    x = weights["embed_tokens.weight"][ids]
    trace = {"embeddings": x}
    for i in range(config["num_hidden_layers"]):
        layer = f"layers.{i}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(normed, f"{layer}.self_attn.{name}_proj")
            .reshape(len(ids), -1, size)
            .swapaxes(0, 1)
            for name in "qkv"
        )
        q, k = rotate(q, angles), rotate(k, angles)
        if i in cache:
            k, v = (np.concatenate(pair, axis=1) for pair in zip(cache[i], (k, v), strict=True))
        cache[i] = k, v
        shared = np.repeat(np.arange(len(k)), heads // len(k))  # Each query head's key-value head.
        scores = np.where(visible(config, i, positions), q @ k[shared].mT / size**0.5, -np.inf)
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        attention /= attention.sum(-1, keepdims=True)
        mixed = (attention @ v[shared]).swapaxes(0, 1).reshape(len(ids), -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")

        hidden = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(hidden, f"{layer}.mlp.gate_proj")
        silu = gate * np.exp(-np.logaddexp(0, -gate))
        x = x + linear(silu * linear(hidden, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
        own = {
            "input_norm": normed,
            "q": q,
            "k": k,
            "v": v,
            "attention": attention[:, -1],
            "output": x,
        }
        trace |= {f"{layer}.{name}": value for name, value in own.items()}
    last = norm(x[-1], "norm")
    head = "lm_head" if "lm_head.weight" in weights else "embed_tokens"
    return trace | {"final_norm": last, "logits": linear(last, head)}


def fair_ccd(
    config: Config, weights: Tensors, inputs: Tensors, caches: dict[str, Cache]
) -> Tensors:
    """One step. `inputs` holds each context's new tokens."""
    trace, share, logits = {}, {}, {}
    for context in CONTEXTS:
        cache = caches.setdefault(context, {})
        own = forward(config, weights, inputs[f"{context}.token_ids"], cache)
        rows = [own[f"layers.{i}.attention"] for i in range(config["num_hidden_layers"])]
        row = np.stack(rows).mean(axis=1, dtype=np.float64)  # [n, T], the mean over heads.
        on_s, on_n = (
            row[:, inputs[f"{context}.{span}"]].sum(-1) for span in ("sensitive", "other")
        )
        share[context] = own["sensitive_share"] = on_s / np.maximum(on_s + on_n, 1e-12)  # Eq. 4
        logits[context] = own["logits"]
        trace |= {f"{context}.{name}": value for name, value in own.items()}

    moved = abs(share["bmt"] - share["snt"]) + abs(share["bpt"] - share["snt"])
    alphas = moved / (2 * np.maximum(share["snt"], 1e-12))  # Eq. 5
    betas = abs(share["snt"] - share["base"]) / np.maximum(1 - share["base"], 1e-12)  # Eq. 6
    sums = np.array([alphas[inputs["layers"]].sum(), betas[inputs["layers"]].sum()])
    alpha, beta = sums / (sums.sum() or 1)  # Eq. 7
    base, bmt, bpt, snt = logits.values()
    fused = snt + alpha * (bmt - bpt) + beta * (snt - base)  # Eq. 3
    by_layer = {"alpha_by_layer": alphas, "beta_by_layer": betas}
    return trace | by_layer | {"alpha": alpha, "beta": beta, "fused_logits": fused}


def generate(config: Config, weights: Tensors, inputs: Tensors, count: int) -> Tensors:
    """Greedy. Every context goes on with the same token, which is in neither S nor N."""
    trace, caches = {}, {}
    for step in range(count):
        own = fair_ccd(config, weights, inputs, caches)
        own["token"] = own["fused_logits"].argmax()
        trace |= {f"steps.{step}.{name}": value for name, value in own.items()}
        inputs = inputs | {f"{context}.token_ids": own["token"][None] for context in CONTEXTS}
    return trace


def main(folder: str, source: str, target: str) -> None:
    config = json.loads(Path(folder, "config.json").read_text())
    if config["model_type"] not in ("llama", "qwen2"):
        raise SystemExit(f"This port runs llama and qwen2, not {config['model_type']}.")
    given = ("token_ids", "sensitive", "other", "answer_tokens", "layers", "step_count")
    with safe_open(source, framework="numpy") as file:
        inputs = {
            name: file.get_tensor(name) for name in file.offset_keys() if name.endswith(given)
        }
    weights = load_weights(Path(folder))
    trace = fair_ccd(config, weights, inputs, {})
    # Free decoding has prompts of its own, which end in the generation prompt.
    own = {name.removeprefix("steps.0."): v for name, v in inputs.items() if "steps.0." in name}
    trace |= generate(config, weights, inputs | own, int(inputs.get("step_count", 0)))
    save_file(inputs | {n: np.array(v, np.float32, order="C") for n, v in trace.items()}, target)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
