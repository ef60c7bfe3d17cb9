"""Opens a checkpoint's files, and loads its safetensors strictly: each is used or explained.

Weights stay memory-mapped in their stored dtype. Nothing in a checkpoint is ever executed.
"""

import json
import re
import shlex
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..transformer import Config, Transformer
from .errors import InputError, refusing

_CACHED_FILE = re.compile(r"(.*)/models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


def replace_it(path: Path) -> str:
    """The remedy for a bad file. In the Hub's cache, only a forced download replaces one."""
    if cached := _CACHED_FILE.fullmatch(path.absolute().as_posix()):
        cache, repo, commit, name = cached.groups()
        command = ["hf", "download", repo.replace("--", "/"), name, "--force-download"]
        command += ["--revision", commit, "--cache-dir", cache]
        return f"To download it again, run `{shlex.join(command)}`."
    return "Copy or download it again from the model's source."


def damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} {fault}. {replace_it(path)}")


def check_file(path: Path) -> Path:
    """Refuses a file that is missing, or that Git LFS has not fetched."""
    if not path.is_file():
        raise damaged(path, "is missing")
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    with refusing(f"{path} is not valid JSON", replace_it(path), ValueError, RecursionError):
        content = json.loads(check_file(path).read_bytes())
    if not isinstance(content, dict):
        raise damaged(path, "does not hold a JSON object")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_PREFIX = re.compile(r"^(language_model\.model\.|model\.language_model\.|language_model\.|model\.)")
_UNUSED = re.compile(r"^(vision_model|multi_modal_projector)\.|rotary_emb\.inv_freq$")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_layout(model: object, names: Collection[str], takes_adapter: bool) -> None:
    """Refuses a folder or a repository whose files include no weights that we can read."""
    if ADAPTER in names and not takes_adapter:  # Beside whole weights, transformers applies it too.
        raise InputError(f"{model} holds an adapter. Merge it, or use --engine transformers.")
    if ADAPTER_WEIGHTS in names if ADAPTER in names else SINGLE in names or INDEX in names:
        return
    others = sorted(n for n in names if n.endswith((".safetensors", ".bin", ".pth", ".gguf")))
    raise InputError(
        f"{model} has neither {SINGLE} nor {INDEX}{f', only {others[:3]}' if others else ''}. "
        "Use the model's whole release in Hugging Face's safetensors layout. Pickled weights can "
        "run code when loaded, so convert those first."
    )


def parameter_name(key: str, config: Config) -> str | None:
    """Our name for a checkpoint's tensor, or None for one that text decoding does not use."""
    name = _PREFIX.sub("", key)
    layer = re.match(r"layers\.(\d+)\.", name)
    is_cross_attention = layer and int(layer[1]) in config.skipped_layer_ids
    return None if is_cross_attention or _UNUSED.search(name) else name


def shard_names(folder: Path, config: Config | None) -> list[str]:
    """The weight files that we need. As in transformers, a single file comes before an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(folder / INDEX, "has no weight_map")
    keys = (key for key in weight_map if config is None or parameter_name(key, config))
    names = sorted({str(weight_map[key]) for key in keys})
    for name in names:
        # By name and not by resolved path, because the Hub's cache is made of links.
        if any(p.anchor or ".." in p.parts for p in (PurePosixPath(name), PureWindowsPath(name))):
            raise InputError(
                f"{folder / INDEX} points outside its folder, at {name!r}. "
                "Get the checkpoint from a source that you trust."
            )
    return names


def weight_files(folder: Path, config: Config) -> list[Path]:
    return [check_file(folder / name) for name in shard_names(folder, config)]


def load_transformer(
    folder: Path, config: Config, device: torch.device, dtype: torch.dtype
) -> Transformer:
    with torch.device("meta"):
        model = Transformer(config, dtype)
    weights = _read_weights(weight_files(folder, config), config)
    if config.tie_word_embeddings and _HEAD in weights and _EMBEDDING not in weights:
        weights[_EMBEDDING] = weights.pop(_HEAD)  # A tied matrix may be stored under either name.
    is_tied = config.tie_word_embeddings and _HEAD not in weights
    expected = model.state_dict()
    if is_tied:
        del expected[_HEAD]
    _check_weights(folder, weights, expected)
    if device.type != "cpu":
        for name, weight in weights.items():
            # Float32 arithmetic widens each weight when it is used, so it is stored narrow.
            keep = dtype == torch.float32 and weight.dtype != torch.float64
            weights[name] = weight.to(device, weight.dtype if keep else dtype)
    if is_tied:
        weights[_HEAD] = weights[_EMBEDDING][: config.vocab_size]
    model.load_state_dict(weights, strict=True, assign=True)
    return model.requires_grad_(False).eval()


def _read_weights(files: list[Path], config: Config) -> dict[str, Tensor]:
    weights = {}
    for path in files:
        with refusing(f"{path} is cut off or damaged", replace_it(path), SafetensorError):
            file = safe_open(path, framework="pt")
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name = parameter_name(key, config)
                if name in weights:
                    raise damaged(path, f"holds a second copy of the tensor {key}")
                if name:
                    weights[name] = file.get_tensor(key)
    return weights


def _check_weights(folder: Path, weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    remedy = "The weights and config.json must come from the same model."
    for fault, names in (
        ("is missing", expected.keys() - weights.keys()),
        ("has the unexplained", weights.keys() - expected.keys()),
    ):
        if names:
            rest = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(f"{folder} {fault} tensor {min(names)}{rest}. {remedy}")
    for name, weight in weights.items():
        if weight.dtype not in _DTYPES:
            raise InputError(f"{name} is stored as {weight.dtype}. Use unquantized weights.")
        if weight.shape != expected[name].shape:
            raise InputError(
                f"{name} has the shape {list(weight.shape)}, but config.json implies "
                f"{list(expected[name].shape)}. {remedy}"
            )


def is_as_built(model: Transformer) -> bool:
    """Whether its modules are those that its config builds, with no hook or changed setting."""

    def settings(module: torch.nn.Module) -> tuple[type, dict[str, object]]:
        others = ("training", "_parameters", "_buffers", "_modules")
        return type(module), {key: each for key, each in vars(module).items() if key not in others}

    with torch.device("meta"):
        plain = Transformer(model.config, model.dtype)
    return list(map(settings, model.modules())) == list(map(settings, plain.modules()))
