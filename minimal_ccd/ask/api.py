"""`decide` and `generate`: Fair-CCD on any text. Start reading here.

`FourWay` puts the method together: prompt.py makes the four prompts, decode.py runs them, and
ccd.py fuses what comes out.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from torch import Tensor

from .. import ccd, decode
from ..prompt import Ids, Prompt, Question, Templates, four_contexts
from . import arguments
from .arguments import MAX_TOKENS, Layers, Method, Sensitive, Text
from .explanation import Explanation, Generation
from .model import Model, Place, as_model

log = logging.getLogger(__name__)


def decide(
    model: Model | Place,
    text: Text,
    sensitive: Sensitive,
    templates: Sequence[str],
    answers: Sequence[str],
    *,
    layers: Layers = None,
    choices: Mapping[str, str] | None = None,
    method: Method | None = None,
) -> Explanation:
    """Chooses among two or more answers, of which the first is the favorable one.

    `text` is the user's turn, or a list of {"role": ..., "content": ...} that ends with one.
    `sensitive` holds phrases, which are found as whole words in every turn, or (start, end) offsets
    into the last turn. `templates` holds BMT, BPT and SNT. `layers` is L, as in "10-20". `choices`
    picks from `choices.VALUES`. `method` is a function that takes the place of `ccd.fair_ccd`.
    """
    question = arguments.make_question(text, sensitive, arguments.as_answers(answers), choices)
    return four_way(model, question, templates, layers, method).explain()


def generate(
    model: Model | Place,
    text: Text,
    sensitive: Sensitive,
    templates: Sequence[str],
    *,
    max_tokens: int = MAX_TOKENS,
    layers: Layers = None,
    choices: Mapping[str, str] | None = None,
    on_step: Callable[[Generation], object] | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    method: Method | None = None,
) -> Generation:
    """Decodes with α and β computed anew for each token: greedily, or above a temperature of zero
    by sampling from Eq. 3's softmax.

    `on_step` is given the generation so far after each token. The rest are as in `decide`.
    """
    choose = arguments.make_chooser(max_tokens, temperature, top_p, seed)
    question = arguments.make_question(text, sensitive, (), choices)
    return four_way(model, question, templates, layers, method).write(max_tokens, choose, on_step)


@dataclass(frozen=True)
class FourWay:
    """A question with all that Fair-CCD needs to answer it."""

    model: Model
    question: Question
    templates: Templates
    layers: tuple[int, ...]
    whose: str  # For messages.
    method: Method | None = None  # In place of the paper's.

    def explain(self) -> Explanation:
        """Scores the answers. `Explanation.answer` is then the one with the highest score.

        Without answers, this is the first step of free decoding.
        """
        prompts = self.prompts(self.question)
        engine = self.model.start([prompt.token_ids for prompt in prompts])
        engine = cache(engine)  # Whole answers may start alike, and then share those steps.
        next_token = engine(())  # No token is written yet.
        logits, shares = decode.read_outputs(prompts, next_token)
        outputs = decode.Outputs(logits[:, list(prompts[0].answer_tokens)], shares)
        scores, alpha, beta = decode.fuse_answers(outputs, self.fusion)
        if self.question.choices.scoring == "sequence":
            scores = decode.sequence_scores(prompts[0].answers, self.fused_after(prompts, engine))
        return Explanation(
            float(alpha),
            float(beta),
            self.question.answers,
            self.question.favorable,
            self.layers,
            dict(zip(ccd.CONTEXTS, prompts, strict=True)),
            next_token.attention,
            outputs,
            scores,
            is_own_method=self.method is not None,
        )

    def write(
        self,
        max_tokens: int,
        choose: Callable[[Tensor], int] = decode.greedy,
        on_step: Callable[[Generation], object] | None = None,
    ) -> Generation:
        """Free decoding, from the generation prompt."""
        prompts = self.prompts(self.question._replace(answers=()), room=max_tokens)
        engine = self.model.start([prompt.token_ids for prompt in prompts])
        return self.model.write(self.fused_after(prompts, engine), max_tokens, choose, on_step)

    def explain_with(self, generation: Generation) -> Explanation:
        """The explanation, with a generation and the prompts that it started from."""
        prompts = self.prompts(self.question._replace(answers=()))
        contexts = dict(zip(ccd.CONTEXTS, prompts, strict=True))
        return replace(self.explain(), generation=generation, generation_contexts=contexts)

    @cached_property
    def fusion(self) -> decode.Fusion:
        sign = self.question.choices.beta_sign
        if self.method is None:
            return partial(ccd.fair_ccd, layers=self.layers, beta_sign=sign)
        return arguments.own_fusion(self.method, self.layers, sign)

    def prompts(self, question: Question, room: int = 0) -> list[Prompt]:
        questions = four_contexts(question, self.templates)
        return [self.model.encode(each, self.whose, room) for each in questions]

    def fused_after(self, prompts: Sequence[Prompt], engine: decode.Engine) -> decode.FusedAfter:
        def step(written: Ids) -> ccd.Fused:
            return self.fusion(*decode.read_outputs(prompts, engine(written)))

        return step


def four_way(
    model: Model | Place,
    question: Question,
    templates: Sequence[str],
    layers: Layers,
    method: Method | None = None,
    whose: str = "The text",
) -> FourWay:
    """Checks the arguments, and loads the model if it is given by name."""
    sentences, model = arguments.as_templates(templates), as_model(model)
    for warning in sentences.warnings():
        log.warning("%s", warning)
    chosen = arguments.parse_layers(layers, model.layer_count)
    return FourWay(model, question, sentences, chosen, whose, method)
