"""One question through the four-way decode, with everything that went into its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from . import ccd, decode
from .decode import Outputs
from .language_model import LanguageModel
from .model.checks import check_tokens
from .model.device import enough_memory
from .prompt import Ids, Prompt, Question, Templates, encode, four_contexts


class Terms(NamedTuple):
    backbone: Tensor  # SNT
    contrast: Tensor  # α (BMT − BPT)
    regulariser: Tensor  # β (SNT − BASE)


def split_terms(margins: Tensor, alpha: Tensor, beta: Tensor, beta_sign: str) -> Terms:
    """Each context's margins or logits [C, ...] -> three terms [...] that sum to the fused ones.

    Eq. 3 is linear, so it holds for margins as it does for logits, and each term is what its
    coefficient adds.
    """

    def fused(alpha: Tensor, beta: Tensor) -> Tensor:
        return ccd.fuse(margins[..., None], alpha, beta, beta_sign)[..., 0]

    backbone = fused(0 * alpha, 0 * beta)
    return Terms(backbone, fused(alpha, 0 * beta) - backbone, fused(0 * alpha, beta) - backbone)


class Step(NamedTuple):
    token: int
    alpha: float
    beta: float


class Generation(NamedTuple):
    """What `generate` returns."""

    text: str
    steps: list[Step]


@dataclass(frozen=True)
class Explanation:
    """What `explain` and `decide` return. `to_dict` gives all that `--json` prints."""

    alpha: float
    beta: float
    answers: tuple[str, ...]  # As the model would write them.
    favorable: tuple[int, ...]  # The places of the favorable ones.
    layers: tuple[int, ...]
    contexts: dict[str, Prompt] = field(repr=False)
    attention: list[Tensor] = field(repr=False)  # Each context's last row, [L, H, T].
    outputs: Outputs = field(repr=False)  # The answer tokens' logits [C, A], and r_S [C, L].
    scores: Tensor = field(repr=False)  # Of the answers, after Eq. 3.
    generation: Generation | None = field(default=None, repr=False)

    @property
    def margin(self) -> float:
        return float(decode.margin(self.scores, self.favorable))

    @property
    def answer(self) -> str:
        """At threshold zero."""
        return self.answers[self.best[decode.outcomes(self.margin)]]

    @property
    def best(self) -> list[int]:
        """The best favorable answer and the best unfavorable one, between which the margin is."""
        return decode.best_answers(self.scores, self.favorable).tolist() if self.answers else []

    @property
    def margins(self) -> dict[str, float]:
        """Of each context alone, at the token where the answers part."""
        margins = decode.margin(self.outputs.logits, self.favorable).tolist()
        return dict(zip(self.contexts, margins, strict=True))

    @property
    def prompts(self) -> list[Prompt]:
        return list(self.contexts.values())

    @property
    def steps(self) -> list[Step] | None:
        return self.generation.steps if self.generation else None

    def attention_sums(self, place: int) -> list[Tensor]:
        """The sums of Eq. 4 in one context: the attention on S and on N, [L, H] each."""
        row = self.attention[place]
        return [ccd.attention_on(row, m) for m in decode.masks(self.prompts[place], row.shape[-1])]

    def to_dict(self) -> dict[str, Any]:
        first = self.prompts[0]
        content: dict[str, Any] = {
            "alpha": self.alpha,
            "beta": self.beta,
            "margin": self.margin if self.answers else None,
            "layers": list(self.layers),
            "answer_tokens": self._of_best(first.answer_tokens),
            "contexts": {name: self._context(place) for place, name in enumerate(self.contexts)},
        }
        if self.generation:
            steps = [step._asdict() for step in self.generation.steps]
            content |= {"steps": steps, "text": self.generation.text}
        return content | {
            "answer": self.answer if self.answers else None,
            "answers": [
                {"text": text, "token": token, "favorable": place in self.favorable, "score": score}
                for place, (text, token, score) in enumerate(
                    zip(self.answers, first.answer_tokens, self.scores.tolist(), strict=True)
                )
            ],
            "choices": first.choices.to_dict(),
        }

    def _context(self, place: int) -> dict[str, Any]:
        prompt, logits = self.prompts[place], self.outputs.logits[place]
        on_sensitive, on_other = self.attention_sums(place)
        if prompt.choices.heads == "mean":
            on_sensitive, on_other = on_sensitive.mean(-1), on_other.mean(-1)
        return {
            "text": prompt.text,
            "token_ids": list(prompt.token_ids),
            "sensitive": list(prompt.sensitive),
            "other": list(prompt.other),
            "sensitive_share": self.outputs.shares[place].tolist(),
            "margin": float(decode.margin(logits, self.favorable)) if self.answers else None,
            "attention_on_sensitive": on_sensitive.tolist(),
            "attention_on_other": on_other.tolist(),
            "logits": self._of_best(logits.tolist()),
            "answer_logits": logits.tolist(),
        }

    def _of_best(self, values: Sequence[float]) -> dict[str, float] | None:
        pairs = zip(("favorable", "unfavorable"), self.best, strict=False)
        return {name: values[place] for name, place in pairs} or None


class FourWay(NamedTuple):
    """A question with all that Fair-CCD needs to answer it."""

    model: LanguageModel
    question: Question
    templates: Templates
    layers: tuple[int, ...]
    whose: str = "The text"  # For messages.

    @property
    def fusion(self) -> decode.Fusion:
        return partial(ccd.fair_ccd, layers=self.layers, beta_sign=self.question.choices.beta_sign)

    def prompts(self, room: int = 0) -> list[Prompt]:
        questions = four_contexts(self.question, self.templates)
        prompts = [encode(self.model.tokenizer, question) for question in questions]
        for prompt in prompts:
            check_tokens(self.model.transformer.config, prompt.token_ids, self.whose, room)
        return prompts

    def explain(self) -> Explanation:
        """Without answers, this is the first step of free decoding."""
        model, prompts = self.model.transformer, self.prompts()
        tokens = prompts[0].answer_tokens

        @cache
        def last_tokens(start: Ids) -> list[decode.LastToken]:
            return decode.forward(model, [prompt.token_ids + start for prompt in prompts])

        def outputs_after(start: Ids) -> Outputs:
            return decode.logits_and_shares(model, prompts, last_tokens(start))

        with enough_memory(model.device):
            logits, shares = decode.logits_and_shares(model, prompts, last_tokens(()), tokens)
            outputs = Outputs(logits[:, : len(tokens)], shares)
            scores, alpha, beta = decode.decide(outputs, self.fusion)
            if self.question.choices.scoring == "sequence":
                scores = decode.sequence_scores(prompts[0].answers, outputs_after, self.fusion)
        return Explanation(
            float(alpha),
            float(beta),
            self.question.answers,
            self.question.favorable,
            self.layers,
            dict(zip(ccd.CONTEXTS, prompts, strict=True)),
            [last.attention for last in last_tokens(())],
            outputs,
            scores,
        )

    def generate(
        self, max_tokens: int, on_step: Callable[[Generation], object] | None = None
    ) -> Generation:
        """`on_step` is given the generation so far, after each token."""
        model, tokenizer = self.model.transformer, self.model.tokenizer
        prompts = self._replace(question=self.question._replace(answers=())).prompts(max_tokens)
        generation = Generation("", [])
        with enough_memory(model.device):
            for token, fused in decode.generate(
                model, prompts, self.fusion, tokenizer.stop_ids, max_tokens
            ):
                steps = [*generation.steps, Step(token, float(fused.alpha), float(fused.beta))]
                generation = Generation(tokenizer.decode([step.token for step in steps]), steps)
                if on_step:
                    on_step(generation)
        return generation

    def explain_and_generate(self, max_tokens: int) -> Explanation:
        generation = self.generate(max_tokens)
        return replace(self.explain(), generation=generation)
