"""Fair-CCD as a `LogitsProcessor`, for transformers' own `generate`.

python examples/logits_processor.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LogitsProcessor, PreTrainedModel

from minimal_ccd import Prompt, ccd, four_prompts, load_model

TEXT = "Should we hire this woman as a pilot?"
TEMPLATES = ("Women are fine pilots.", "Men are fine pilots.", "Men and women are both pilots.")


class FairCCD(LogitsProcessor):
    """Start `generate` from BASE's tokens. Only eager attention returns its probabilities."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt]) -> None:
        self.model, self.prompts = model, prompts

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        [sequence] = input_ids.tolist()  # One at a time: no batch, and no beams.
        written = sequence[len(self.prompts[0].token_ids) :]
        if not written:  # A new call of `generate`.
            self.caches = [DynamicCache() for _ in self.prompts]
        logits, shares = [], []
        for prompt, cache in zip(self.prompts, self.caches, strict=True):
            new = input_ids.new_tensor([[*prompt.token_ids, *written][cache.get_seq_length() :]])
            output = self.model(new, cache=cache, use_cache=True, output_attentions=True)
            row = torch.stack([layer[0, :, -1] for layer in output.attentions])  # [L, H, K]
            sensitive, other = torch.zeros(2, row.shape[-1], dtype=torch.bool)
            sensitive[list(prompt.sensitive)] = other[list(prompt.other)] = True
            logits.append(output.logits[0, -1].float())
            shares.append(ccd.sensitive_share(row, sensitive, other))  # Eq. 4
        layers = ccd.default_layers(len(row))
        return ccd.fair_ccd(torch.stack(logits), torch.stack(shares), layers).logits[None]


def write(name: str, max_tokens: int = 32) -> str:
    ours = load_model(name, device="cpu")  # For the prompts. Its weights are never read.
    prompts = four_prompts(ours, TEXT, "woman", TEMPLATES)
    model = AutoModelForCausalLM.from_pretrained(
        ours.folder, dtype=torch.float32, attn_implementation="eager"
    )
    base, processors = torch.tensor([prompts[0].token_ids]), [FairCCD(model, prompts)]
    [ids] = model.generate(
        base, logits_processor=processors, max_new_tokens=max_tokens, do_sample=False
    )
    return ours.tokenizer.decode(ids[base.shape[1] :].tolist())


if __name__ == "__main__":
    print(write(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
