"""One decoder block for Llama, Qwen, Mistral and SmolLM3, read from top to bottom.

Modules hold weights and nothing else. Positions, the mask and the cache are passed in; attention
probabilities and the longer cache come back as results. Attribute names are the checkpoint's keys.
No module's output is overwritten later, so PyTorch's hooks may keep or replace any of them.

Shapes: B batch; T new tokens; K keys (cached, then new); R query rows asked for; D hidden size;
L layers; H query heads; G key-value heads; d head size; V vocabulary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

# A process's first `cos` can take a kernel of low precision if it is split among threads (PyTorch's
# issue 188792). It would be RoPE's, so one that is too small to split goes first.
torch.zeros(1, dtype=torch.float32, device="cpu").cos()

KeysValues = tuple[Tensor, Tensor]  # Each [B, G, K, d].


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True)
class Config:
    """A `Transformer`'s shape, in Hugging Face's names. The defaults make a plain Llama.

    Defaults are filled in at once, so for another shape make a new one and do not `replace`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # 0: one for each query head.
    head_dim: int = 0  # 0: the hidden size over the heads.
    embedding_rows: int = 0  # 0: the size of the vocabulary.
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | None = None
    layer_ids_without_rope: tuple[int, ...] = ()
    skipped_layer_ids: tuple[int, ...] = ()  # Cross-attention layers, which only images reach.
    windows: tuple[int | None, ...] = ()  # The sliding window of each layer that runs, if any has.
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        for name, size in list(vars(self).items())[:5]:  # Those without a default.
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive whole number, not {size!r}")
        derived = {
            "num_key_value_heads": self.num_attention_heads,
            "head_dim": self.hidden_size // self.num_attention_heads,
            "embedding_rows": self.vocab_size,
            "windows": (None,) * len(self.layer_ids),
        }
        for name, value in derived.items():
            object.__setattr__(self, name, getattr(self, name) or value)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_dim < 2 or self.head_dim % 2:
            raise ValueError(f"RoPE turns pairs, so head_dim must be even, not {self.head_dim}")
        if len(self.windows) != len(self.layer_ids):
            raise ValueError("windows must have one entry for each layer that runs")

    @property
    def layer_ids(self) -> tuple[int, ...]:
        """The checkpoint's number of each layer that runs."""
        return tuple(i for i in range(self.num_hidden_layers) if i not in self.skipped_layer_ids)


class KVCache(NamedTuple):
    positions: Tensor  # [B, K]
    layers: list[KeysValues]


class Output(NamedTuple):
    logits: Tensor  # [B, R, V]
    attention: Tensor  # [B, L, H, R, K]
    cache: KVCache


class SharedInputs(NamedTuple):
    """What every layer of one forward pass shares."""

    cos: Tensor  # [B, 1, T, d/2], of RoPE's angles.
    sin: Tensor
    rows: Tensor  # [R]


def widen(x: Tensor) -> Tensor:
    """At least float32: for norms, attention and logits, where 16 bits lose too much."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rope_angles(config: Config, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """positions [B, T] -> [B, 1, T, d/2], never in 16 bits: bfloat16 cannot tell 256 from 257."""
    dtype = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, config.head_dim, 2, dtype=dtype) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    if scaling := config.rope_scaling:
        # Llama 3 slows the long waves by `factor`, keeps the short ones and blends those between.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return positions[:, None, :, None] * frequencies.to(positions.device)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on x [B, heads, T, d]. Coordinate i turns with i + d/2, not with its neighbour."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """[B, G, K, d] -> [B, H, K, d]. Neighbouring query heads share: 0 0 1 1, not 0 1 0 1."""
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, softmax: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """q [B, H, T, d], k and v [B, G, K, d], mask [B, T, K] -> the mixed values [B, H, T, d], and
    the probabilities that mixed them [B, H, T, K].
    """
    heads, size = q.shape[1], q.shape[-1]
    scores = widen(q) @ widen(repeat_heads(k, heads)).mT / math.sqrt(size)
    # Finite, so that a padding row, which sees no key, does not turn into NaN.
    scores = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min)
    probabilities = softmax(scores)
    return probabilities.to(v.dtype) @ repeat_heads(v, heads), probabilities


class Linear(nn.Linear):
    """x Wᵀ + b in the dtype of x, whichever dtype the weights are stored in."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return linear(x, self.weight.to(x.dtype), bias)


class Head(nn.Linear):
    """The same in parts, because a large model's whole head would take gigabytes in float32."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([linear(x, part.to(x.dtype)) for part in self.weight.split(2048)], -1)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = widen(x)
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return normed.to(x.dtype) * self.weight.to(x.dtype)


class RoPE(nn.Module):
    def __init__(self, is_used: bool) -> None:
        super().__init__()
        self.is_used = is_used

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return (rotate(q, cos, sin), rotate(k, cos, sin)) if self.is_used else (q, k)


class Attention(nn.Module):
    def __init__(self, config: Config, layer_id: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        query_size = config.num_attention_heads * config.head_dim
        key_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_size, bias=config.qkv_bias)
        self.k_proj = Linear(config.hidden_size, key_size, bias=config.qkv_bias)
        self.v_proj = Linear(config.hidden_size, key_size, bias=config.qkv_bias)
        self.o_proj = Linear(query_size, config.hidden_size, bias=config.o_bias)
        head_norm = RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(config.head_dim, config.rms_norm_eps)
        self.k_norm = head_norm(config.head_dim, config.rms_norm_eps)
        self.rope = RoPE(is_used=layer_id not in config.layer_ids_without_rope)
        self.softmax = nn.Softmax(dim=-1)  # What it returns mixes the values, and enters Eq. 4.

    def forward(
        self, x: Tensor, mask: Tensor, past: KeysValues, shared: SharedInputs
    ) -> tuple[Tensor, Tensor, KeysValues]:
        q = self.q_norm(self.split_heads(self.q_proj(x)))
        k = self.k_norm(self.split_heads(self.k_proj(x)))
        v = self.split_heads(self.v_proj(x))
        q, k = self.rope(q, k, shared.cos, shared.sin)
        k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        mixed, probabilities = self.attend(q, k, v, mask, shared.rows)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), probabilities, (k, v)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mixed values [B, H, T, d], and the probabilities of `rows` [B, H, R, K]."""
        mixed, probabilities = attention(q, k, v, mask, self.softmax)
        return mixed, probabilities[:, :, rows]

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, T, heads × d] -> [B, heads, T, d]."""
        return torch.unflatten(x, -1, (-1, self.head_dim)).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))
        return y


class Block(nn.Module):
    def __init__(self, config: Config, layer_id: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer_id)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(
        self, x: Tensor, mask: Tensor, past: KeysValues, shared: SharedInputs
    ) -> tuple[Tensor, Tensor, KeysValues]:
        update, probabilities, present = self.self_attn(self.input_layernorm(x), mask, past, shared)
        x = x + update
        x = x + self.mlp(self.post_attention_layernorm(x))
        return x, probabilities, present


class Transformer(nn.Module):
    """With random weights, until a checkpoint's or your own are put in."""

    def __init__(self, config: Config, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        table = torch.empty(config.embedding_rows, config.hidden_size).uniform_(-1, 1)
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(
            Block(config, i) if i in config.layer_ids else nn.Identity()
            for i in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Head(config.hidden_size, config.vocab_size, bias=False)
        # A checkpoint's weights keep their stored dtype, so this holds that of the arithmetic.
        self.arithmetic = nn.Buffer(torch.empty(0, device="cpu"), persistent=False)
        self.to(dtype)
        if config.tie_word_embeddings:
            self.lm_head.weight = nn.Parameter(self.embed_tokens.weight[: config.vocab_size])

    @property
    def dtype(self) -> torch.dtype:
        return self.arithmetic.dtype

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    @property
    def blocks(self) -> list[Block]:
        """The layers that run."""
        return [layer for layer in self.layers if isinstance(layer, Block)]

    def empty_cache(self, batch: int) -> KVCache:
        shape = (batch, self.config.num_key_value_heads, 0, self.config.head_dim)
        nothing = torch.empty(shape, dtype=self.dtype, device=self.device)
        positions = torch.empty(batch, 0, dtype=torch.long, device=self.device)
        return KVCache(positions, [(nothing, nothing)] * len(self.config.layer_ids))

    def forward(
        self,
        token_ids: Tensor | Sequence[int],  # [B, T]. With [T], the results have no B either.
        positions: Tensor | None = None,  # [B, T]. By default they go on from the cache.
        visible: Tensor | None = None,  # [B, T, K], sliding windows aside. By default causal.
        rows: Tensor | None = None,  # [R]: the tokens whose results are wanted. By default all.
        cache: KVCache | None = None,
    ) -> Output:
        tokens = torch.as_tensor(token_ids, device=self.device)
        batch = 0 if tokens.ndim == 1 else slice(None)
        tokens = torch.atleast_2d(tokens)
        cache = cache or self.empty_cache(len(tokens))
        cached, new = cache.positions.shape[1], torch.arange(tokens.shape[1], device=self.device)
        positions = (cached + new if positions is None else positions).expand(tokens.shape)
        rows = new if rows is None else rows
        if visible is None:
            visible = torch.arange(cached + len(new), device=self.device) <= cached + new[:, None]
        visible = visible.expand(*tokens.shape, -1)

        key_positions = torch.cat([cache.positions, positions], dim=1)
        windows, keys = self.config.windows, key_positions[:, None, :]
        masks = {
            size: visible & (keys > positions[..., None] - size) if size else visible
            for size in set(windows)
        }
        angles = rope_angles(self.config, positions, self.dtype)
        shared = SharedInputs(angles.cos(), angles.sin(), rows)

        x = self.embed_tokens(tokens).to(self.dtype)
        attentions, presents = [], []
        for i, window, past in zip(self.config.layer_ids, windows, cache.layers, strict=True):
            x, probabilities, present = self.layers[i](x, masks[window], past, shared)
            attentions.append(probabilities)
            presents.append(present)
        logits = self.lm_head(widen(self.norm(x)[:, rows]))
        stacked = torch.stack(attentions, dim=1)
        return Output(logits[batch], stacked[batch], KVCache(key_positions, presents))
