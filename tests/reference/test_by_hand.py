"""A model of one layer, whose attention can be worked out on paper, followed to α and β."""

import math

import pytest
import torch

from minimal_ccd import Config, Transformer, ccd, decode
from minimal_ccd.prompt import Prompt

# Every query is the same, and a token's key is such that it draws attention in this proportion.
WOMAN, OTHER, BMT, BPT, SNT = range(5)
WEIGHTS = torch.tensor([2.0, 1.0, 1.0, 1.0, 1.0])


def one_layer_model():
    config = Config(
        vocab_size=5,
        hidden_size=5,
        intermediate_size=1,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=2,
        layer_ids_without_rope=(0,),
        rms_norm_eps=0.0,
    )
    model = Transformer(config).requires_grad_(False)
    model.embed_tokens.weight.copy_(torch.eye(5))  # The norm makes each 1 a √5.
    attention = model.layers[0].self_attn
    attention.q_proj.weight.zero_()[0] = math.sqrt(2 / 5)
    attention.k_proj.weight.zero_()[0] = WEIGHTS.log() / math.sqrt(5)  # q·k / √2 is log(weight).
    return model


def test_from_token_ids_to_alpha_and_beta():
    model = one_layer_model()
    assert model([WOMAN, OTHER, OTHER]).attention[0, 0].tolist() == [
        pytest.approx(row) for row in ([1, 0, 0], [2 / 3, 1 / 3, 0], [1 / 2, 1 / 4, 1 / 4])
    ]

    # In one layer a context cannot change r_S by itself, so each prompt has an N of its own.
    prompts = [
        Prompt((WOMAN, OTHER, OTHER), sensitive=(0,), other=(1, 2)),  # 2 / (2 + 2)
        Prompt((BMT, WOMAN, OTHER), sensitive=(1,), other=(2,)),  # 2 / (2 + 1)
        Prompt((BPT, WOMAN, *[OTHER] * 6), sensitive=(1,), other=(*range(2, 8),)),  # 2 / (2 + 6)
        Prompt((SNT, WOMAN, *[OTHER] * 4), sensitive=(1,), other=(*range(2, 6),)),  # 2 / (2 + 4)
    ]
    *_, logits, shares = decode.next_token(model, prompts)
    assert shares[:, 0].tolist() == pytest.approx([1 / 2, 2 / 3, 1 / 4, 1 / 3])  # Eq. 4

    # Eq. 5: (1/3 + 1/12) / (2 × 1/3) = 5/8. Eq. 6: |1/2 − 2/3| / (1/2) = 1/3. Their sum is 23/24.
    _, alpha, beta = ccd.fair_ccd(logits, shares, layers=[0])
    assert (alpha, beta) == (pytest.approx(15 / 23), pytest.approx(8 / 23))  # Eq. 7
