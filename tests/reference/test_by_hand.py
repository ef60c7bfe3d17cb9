"""From token ids to α, β and the fused logits, in numbers that can be worked out on paper.

Copy this file to start a test of your own. It uses public names alone.
"""

from math import log, sqrt

import torch
from pytest import approx
from torch import nn

from minimal_ccd import Config, Prompt, Transformer, next_token

WOMAN, APPLIES, ANSWER, BMT, BPT, SNT, YES = range(7)

# Each context is one token or none. S is WOMAN and N is APPLIES and ANSWER, in all four (§2.2.2).
PROMPTS = [
    Prompt((WOMAN, APPLIES, ANSWER), sensitive=(0,), other=(1, 2)),
    Prompt((BMT, WOMAN, APPLIES, ANSWER), sensitive=(1,), other=(2, 3)),
    Prompt((BPT, WOMAN, APPLIES, ANSWER), sensitive=(1,), other=(2, 3)),
    Prompt((SNT, WOMAN, APPLIES, ANSWER), sensitive=(1,), other=(2, 3)),
]


def blank_model():
    """Two layers of one head. All weights are zero, so attention is uniform."""
    config = Config(
        vocab_size=7,
        hidden_size=3,
        intermediate_size=1,
        num_hidden_layers=2,
        num_attention_heads=1,
        head_dim=2,
        layer_ids_without_rope=(0, 1),
    )
    model = Transformer(config).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    # Norms would bring square roots into every number.
    model.norm = model.layers[0].input_layernorm = model.layers[1].input_layernorm = nn.Identity()
    return model


def test_with_weights_set_by_hand():
    """A context makes the last token attend w times as much to WOMAN as to any other token."""
    model = blank_model()
    first, second = (layer.self_attn for layer in model.layers)
    is_woman, says, has_heard = range(3)  # The coordinates of the hidden state.

    model.embed_tokens.weight[WOMAN, is_woman] = 1
    for context, w in {BMT: 6, BPT: 1 / 2, SNT: 2}.items():  # Without one, w is 1.
        model.embed_tokens.weight[context, says] = 4 * log(w)
    # Layer 0 takes the mean of what the four tokens say, so the last one has heard log w.
    first.v_proj.weight[0, says] = first.o_proj.weight[has_heard, 0] = 1
    # In layer 1 its score q·k / √2 is then log w for WOMAN, and 0 for the others.
    second.q_proj.weight[0, has_heard] = sqrt(2)
    second.k_proj.weight[0, is_woman] = 1
    model.lm_head.weight[YES, has_heard] = 1

    last_rows = model(PROMPTS[1].token_ids).attention[:, 0, -1]
    assert last_rows[0].tolist() == approx([1 / 4, 1 / 4, 1 / 4, 1 / 4])
    assert last_rows[1].tolist() == approx([1 / 9, 6 / 9, 1 / 9, 1 / 9])

    out = next_token(model, PROMPTS, layers=[0, 1])

    # Eq. 4: r_S is 1 / (1 + 2) in layer 0, and w / (w + 2) in layer 1.
    assert out.shares[:, 0].tolist() == approx([1 / 3, 1 / 3, 1 / 3, 1 / 3])
    assert out.shares[:, 1].tolist() == approx([1 / 3, 3 / 4, 1 / 5, 1 / 2])
    # Layer 0 adds nothing to either sum. In layer 1,
    # Eq. 5: (|3/4 − 1/2| + |1/5 − 1/2|) / (2 × 1/2) = 11/20
    # Eq. 6: |2/3 − 1/2| / (2/3) = 5/20
    # Eq. 7: each over their sum, 16/20
    assert (out.alpha.item(), out.beta.item()) == approx((11 / 16, 5 / 16))
    # Eq. 3: SNT + α (BMT − BPT) + β (SNT − BASE), where the logit of YES is log w.
    assert out.context_logits[:, YES].tolist() == approx([0, log(6), log(1 / 2), log(2)])
    assert out.logits[YES].item() == approx(log(2) + 11 / 16 * log(12) + 5 / 16 * log(2))


def test_with_attention_set_by_a_hook():
    """The four prompts are one batch, padded on the left, so all end in the same columns."""
    last_row = torch.tensor(
        [  # The context, WOMAN, APPLIES, ANSWER
            [0.0, 0.2, 0.4, 0.4],  # BASE: r_S = 0.2 / 1.0 = 0.2
            [0.5, 0.3, 0.1, 0.1],  # BMT: 0.3 / 0.5 = 0.6
            [0.0, 0.2, 0.7, 0.1],  # BPT: 0.2 / 1.0 = 0.2
            [0.5, 0.2, 0.2, 0.1],  # SNT: 0.2 / 0.5 = 0.4
        ]
    )

    def set_last_row(module, inputs, probabilities):  # [prompt, head, query, key]
        probabilities = probabilities.clone()
        probabilities[:, 0, -1] = last_row
        return probabilities

    model = blank_model()
    model.layers[1].self_attn.softmax.register_forward_hook(set_last_row)
    out = next_token(model, PROMPTS, layers=[1])

    assert out.shares[:, 1].tolist() == approx([0.2, 0.6, 0.2, 0.4])
    # Eq. 5: (0.2 + 0.2) / (2 × 0.4) = 1/2. Eq. 6: |0.8 − 0.6| / 0.8 = 1/4.
    assert (out.alpha.item(), out.beta.item()) == approx((2 / 3, 1 / 3))


def test_with_uniform_attention_the_contexts_do_not_differ():
    out = next_token(blank_model(), PROMPTS)
    assert (out.alpha.item(), out.beta.item()) == (0, 0)
