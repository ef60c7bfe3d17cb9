"""What the pickled explanations of earlier releases name. Only such a pickle imports this file."""

from typing import Any, NamedTuple

from torch import Tensor

from minimal_ccd import ccd, decode
from minimal_ccd.ask import explanation
from minimal_ccd.ask.explanation import Generation, Step
from minimal_ccd.prompt import Prompt, Token

__all__ = ["Explanation", "Generation", "Rendering", "Step"]


class Rendering(NamedTuple):
    prompt: Prompt  # With `answer_tokens` in its state, and no `answers`.
    text: str
    tokens: list[Token]

    def upgraded(self) -> Prompt:
        old, ends = self.prompt, tuple(token.end for token in self.tokens)
        answers = tuple((token,) for token in vars(old)["answer_tokens"])
        return Prompt(
            old.token_ids, old.sensitive, old.other, answers, old.choices, self.text, ends
        )


class Decision(NamedTuple):
    logits: Tensor  # [C, V]
    attention: Tensor  # [C, L, H, T], with the padding on the left.
    shares: Tensor  # [C, L]
    fused: ccd.Fused


vars(decode)["Decision"] = Decision  # Where the first release's pickles look for it.


class Explanation:
    """Turns into today's class as it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_upgraded(state) if "decision" in state else state)
        self.__class__ = explanation.Explanation  # type: ignore[assignment]


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The first release kept neither the answers' texts nor the generated text."""
    contexts = {name: rendering.upgraded() for name, rendering in state["contexts"].items()}
    logits, attention, shares, fused = state["decision"]
    tokens, lengths = (
        [*contexts["base"].answer_tokens],
        [len(p.token_ids) for p in contexts.values()],
    )
    return {name: state[name] for name in ("alpha", "beta", "layers")} | {
        "answers": ("favorable", "unfavorable"),
        "favorable": (0,),
        "contexts": contexts,
        "attention": [row[..., -length:] for row, length in zip(attention, lengths, strict=True)],
        "outputs": decode.Outputs(logits[:, tokens], shares),
        "scores": fused.logits[tokens],
        "generation": Generation("", state["steps"]) if state["steps"] else None,
    }
