"""Any causal model of transformers as an engine. It supplies logits and attention rows alone.

Each context runs by itself, so nothing rests on how a model treats padding. transformers is
optional, and is imported only to load a model by name.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import pad

from minimal_ccd import decode
from minimal_ccd.ask.model import LanguageModel, Limits, Model, Place, load_model
from minimal_ccd.load.chat import ChatTemplate
from minimal_ccd.load.device import choose_device, choose_dtype, enough_memory
from minimal_ccd.load.errors import InputError
from minimal_ccd.load.tokenizer import Tokenizer, stop_ids
from minimal_ccd.load.vocabulary import JsonVocabulary
from minimal_ccd.prompt import Ids

ENGINE = "transformers"
# transformers collects attention by hooks that it never removes, and with them no model pickles.
_HOOKED = "_output_capturing_hooks_installed"
_ADAPTER_STATE = "active_adapters", "disable_adapters", "merged_adapters", "scaling"  # In peft.


class TransformersModel(Model):
    """What `from_transformers` returns."""

    def __init__(self, module: Any, tokenizer: Any) -> None:
        self.module, self._their_tokenizer = module, tokenizer
        self.name, self.revision = module.name_or_path or type(module).__name__, None
        self.tokenizer = _as_ours(tokenizer, module)
        self._layer_count = len(self.start([(0, 0)])(()).attention[0])

    def __repr__(self) -> str:
        return f"TransformersModel(name={self.name!r})"

    def start(self, sequences: Sequence[Ids]) -> decode.Engine:
        return _Contexts(self.module, sequences)

    @property
    def layer_count(self) -> int:
        """In a hybrid model, only those with attention count."""
        return self._layer_count

    @property
    def limits(self) -> Limits:
        context = getattr(self.module.config.get_text_config(), "max_position_embeddings", None)
        return Limits(context or 2**20, len(self.module.get_input_embeddings().weight))

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.module.dtype
        return dtype

    @property
    def weights_sha256(self) -> str:
        """Also of which adapters are in use, since that changes no tensor."""
        layers = (part for part in self.module.modules() if hasattr(part, "merged_adapters"))
        state = [[getattr(layer, name, None) for name in _ADAPTER_STATE] for layer in layers]
        if not state:
            return self.tensors_sha256
        return hashlib.sha256(f"{self.tensors_sha256} {state}".encode()).hexdigest()

    @cached_property
    def tensors_sha256(self) -> str:
        """Of the tensors in memory, since they may differ from any file's."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.module.state_dict().items()):
            digest.update(name.encode())
            if isinstance(tensor, Tensor) and not tensor.is_meta:  # Offloaded ones have no data.
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[Any, ...]]:
        return from_transformers, (self.module, self._their_tokenizer)


def from_transformers(model: Any, tokenizer: Any) -> Model:
    """A causal model of transformers, as every function here takes a model.

    It may be quantized, be spread over devices, or have an adapter, and it is left as it was found.
    Call this again after you change its weights.
    """
    if not hasattr(model, "can_generate") or not model.can_generate():
        raise InputError(
            f"A {type(model).__name__} predicts no next token. Load the model with "
            "AutoModelForCausalLM, and give it before its tokenizer."
        )
    if model.config.is_encoder_decoder:
        raise InputError("Eq. 4 needs one causal model's attention, and this has an encoder.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError("This adapter adds tokens of its own, for which Eq. 4 has no place.")
    return TransformersModel(model, tokenizer)


def load(name: Place, device: str = "auto", dtype: str = "float32") -> TransformersModel:
    """For `--engine transformers`. A model that our own blocks run comes from the same files."""
    if not find_spec("transformers"):
        raise InputError(
            '--engine transformers needs that package. Run `pip install ".[transformers]"` in '
            "a clone of minimal-ccd."
        )
    from transformers import AutoModelForCausalLM, AutoTokenizer

    target, arithmetic, ours = choose_device(device), choose_dtype(dtype), None
    with suppress(InputError):
        ours = load_model(name, device="cpu")
    place, _, revision = (str(ours.folder), "", "") if ours else str(name).partition("@")
    options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
    try:
        tokenizer = AutoTokenizer.from_pretrained(place, **options)
        with enough_memory(target):
            module, loading = AutoModelForCausalLM.from_pretrained(
                place, dtype=arithmetic, use_safetensors=True, output_loading_info=True, **options
            )
            module = module if getattr(module, "is_quantized", False) else module.to(target)
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(f"transformers cannot load {name}. {error}") from error
    if missing := loading["missing_keys"]:  # transformers would leave them random.
        raise InputError(f"{name} is missing the tensor {min(missing)}. Get the whole checkpoint.")
    model = TransformersModel(module, tokenizer)
    model.name = str(name)
    if ours:  # So that a fit of either engine serves the other.
        model.revision, model.tensors_sha256 = ours.revision, ours.weights_sha256
    return model


def for_engine(
    model: Model | Place, engine: str, device: str = "auto", dtype: str = "float32"
) -> Model:
    """The model that an engine runs. `device` and `dtype` are for one that is given by name."""
    if isinstance(model, LanguageModel) and engine == ENGINE:
        theirs = load(model.folder, str(model.device), str(model.dtype))
        theirs.name, theirs.revision = model.name, model.revision
        return theirs
    if isinstance(model, Model):
        return model
    return (load if engine == ENGINE else load_model)(model, device=device, dtype=dtype)


class _Contexts:
    """`decode.PaddedBatch`'s counterpart, with a KV cache for each context."""

    def __init__(self, module: Any, sequences: Sequence[Ids]) -> None:
        self.module, self.sequences = module, sequences
        self.written: Ids | None = None  # What the caches hold after the prompts.
        self.caches: list[Any] = []

    @torch.no_grad()
    def __call__(self, written: Ids) -> decode.NextToken:
        whole = [prompt + written for prompt in self.sequences]
        with enough_memory(self.module.device), _left_as_found(self.module):
            if not (written and written[:-1] == self.written):
                # In one piece, because some models' positions or states depend on the pieces.
                self.caches = [
                    self._read(ids[:-1]).get("cache") if ids[1:] else None for ids in whole
                ]
            self.module.set_attn_implementation("eager")  # No other returns its probabilities.
            outputs = [
                self._read(ids[-1:], cache, with_attention=True)
                for ids, cache in zip(whole, self.caches, strict=True)
            ]
        self.written, self.caches = written, [output.get("cache") for output in outputs]
        logits = torch.stack([output.logits[0, -1].float().cpu() for output in outputs])
        rows = list(map(_last_row, outputs, map(len, whole)))
        return decode.NextToken(decode.check_finite(logits), rows)

    def _read(self, ids: Ids, cache: Any = None, with_attention: bool = False) -> Any:
        return self.module(
            input_ids=torch.tensor([ids], device=self.module.device),
            cache=cache,
            use_cache=True,
            output_attentions=with_attention,
            logits_to_keep=1,
            return_dict=True,
        )


def _last_row(output: Any, length: int) -> Tensor:
    """[L, H, K]. A sliding window's cache has dropped the oldest keys, which get no attention."""
    layers = [each for each in output.get("attentions") or () if getattr(each, "ndim", 0) == 4]
    if not layers:
        raise InputError("The model gives no attention, which Eq. 4 needs. Choose a transformer.")
    if output.get("cache") is None:
        raise InputError("The model gives no KV cache, which the last token's pass needs.")
    rows = (each[0, :, -1].float().cpu() for each in layers)
    return torch.stack([pad(row, (length - row.shape[-1], 0)) for row in rows])


@contextmanager
def _left_as_found(module: Any) -> Iterator[None]:
    """Dropout is off meanwhile."""
    parts = {key: getattr(module.config, key, None) for key in module.config.sub_configs}
    configs = {"": module.config} | {key: part for key, part in parts.items() if part}
    before = {key: config._attn_implementation for key, config in configs.items()}
    found = {part: (part.training, set(part._forward_hooks)) for part in module.modules()}
    unhooked = [part for part in found if not getattr(part, _HOOKED, False)]
    try:
        module.eval()
        yield
    finally:
        module.set_attn_implementation({key: kind for key, kind in before.items() if kind})
        for part, (was_training, hooks) in found.items():
            part.training = was_training
            for added in part._forward_hooks.keys() - hooks:
                del part._forward_hooks[added]
        for part in unhooked:
            vars(part).pop(_HOOKED, None)


def _as_ours(tokenizer: Any, module: Any) -> Tokenizer:
    """So the prompts are made by the same code, with the same date and with markers as text."""
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(
            f"A {type(tokenizer).__name__} gives no character offsets, which S and N need. Give "
            "the model's fast tokenizer, from AutoTokenizer."
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # As from a folder without one.
        raise InputError("The tokenizer has no vocabulary. Add the model's own tokenizer files.")
    vocabulary = JsonVocabulary(tokenizer.backend_tokenizer.to_str().encode(), {})
    template = None
    if tokenizer.chat_template:
        family = module.config.model_type
        template = ChatTemplate(tokenizer.get_chat_template(), tokenizer.special_tokens_map, family)
    places = tokenizer, module.generation_config, module.config.get_text_config()
    stops = stop_ids(getattr(place, "eos_token_id", None) for place in places)
    return Tokenizer(vocabulary, template, stops)
