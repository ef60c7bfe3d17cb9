"""One row through the four-way decode, with everything that went into its decision."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from minimal_ccd import ccd, decode
from minimal_ccd.evaluation.fit import make_setup
from minimal_ccd.model.device import enough_memory
from minimal_ccd.model.language_model import LanguageModel
from minimal_ccd.options import Options
from minimal_ccd.reading.reader import Reader, check_finite
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question, Rendering, render
from minimal_ccd.task.task import Task


class Step(NamedTuple):
    token: int
    alpha: float
    beta: float


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. `to_dict` holds the rest, as `explain --json` prints it."""

    alpha: float
    beta: float
    margin: float
    layers: tuple[int, ...]
    contexts: dict[str, Rendering] = field(repr=False)
    decision: decode.Decision = field(repr=False)
    steps: list[Step] | None = field(repr=False)

    @property
    def prompts(self) -> list[decode.Prompt]:
        return [rendering.prompt for rendering in self.contexts.values()]

    @property
    def margins(self) -> dict[str, float]:
        """Of each context alone."""
        values = decode.margin(self.decision.logits, self.prompts[0].answer_tokens).tolist()
        return dict(zip(self.contexts, values, strict=True))

    def to_dict(self) -> dict[str, Any]:
        favorable, unfavorable = self.prompts[0].answer_tokens
        steps = {} if self.steps is None else {"steps": [step._asdict() for step in self.steps]}
        return {
            "alpha": self.alpha,
            "beta": self.beta,
            "margin": self.margin,
            "layers": list(self.layers),
            "answer_tokens": {"favorable": favorable, "unfavorable": unfavorable},
            "contexts": {
                name: {
                    "text": text,
                    "token_ids": list(prompt.token_ids),
                    "sensitive": list(prompt.sensitive),
                    "other": list(prompt.other),
                    "sensitive_share": shares.tolist(),
                    "margin": self.margins[name],
                }
                for (name, (prompt, text, _)), shares in zip(
                    self.contexts.items(), self.decision.shares, strict=True
                )
            },
        } | steps


def explain_row(
    task: Task, model: LanguageModel, row: Row, options: Options, generate: bool
) -> Explanation:
    reader, transformer = Reader(model, task), model.transformer
    layers = make_setup(reader, options).layers
    questions = [Question(row.values, context) for context in ("", *task.templates)]
    for question in questions:
        reader.check_length(question, f"Row {row.number}", options.max_tokens * generate)
    prompts = [reader.prompt(question) for question in questions]
    fusion = partial(ccd.fair_ccd, layers=layers)

    steps = None
    with enough_memory(transformer.device):
        decision = decode.decide(transformer, prompts, fusion)
        check_finite(decision.fused.logits)
        if generate:
            free = [reader.prompt(question, free=True) for question in questions]
            tokens = decode.generate(
                transformer, free, fusion, model.tokenizer.stop_ids, options.max_tokens
            )
            steps = [Step(token, float(each.alpha), float(each.beta)) for token, each in tokens]
    logits, alpha, beta = decision.fused
    margin = float(decode.margin(logits, prompts[0].answer_tokens))
    renderings = (render(task, model.tokenizer, question) for question in questions)
    contexts = dict(zip(ccd.CONTEXTS, renderings, strict=True))
    return Explanation(float(alpha), float(beta), margin, layers, contexts, decision, steps)
