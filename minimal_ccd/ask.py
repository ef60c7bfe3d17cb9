"""`decide` and `generate`: Fair-CCD on any text, with no task file and no table."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from . import ccd
from .choices import parse_choices
from .errors import InputError
from .explanation import Explanation, FourWay, Generation
from .language_model import LanguageModel, load_model
from .model.vocabulary import Span
from .prompt import Question, Templates

MAX_TOKENS = 32

Place = str | os.PathLike[str]
Sensitive = str | Sequence[str | Span]


def decide(
    model: LanguageModel | Place,
    text: str,
    sensitive: Sensitive,
    templates: Sequence[str],
    answers: Sequence[str],
    *,
    layers: str | None = None,
    choices: Mapping[str, str] | None = None,
) -> Explanation:
    """Chooses among two or more answers, of which the first is the favorable one.

    `sensitive` holds phrases, which are found as whole words, or (start, end) offsets into `text`.
    `templates` holds BMT, BPT and SNT. `layers` and `choices` are as in `Options`.
    """
    question = make_question(text, sensitive, answers, choices or {})
    return four_way(model, question, templates, layers).explain()


def generate(
    model: LanguageModel | Place,
    text: str,
    sensitive: Sensitive,
    templates: Sequence[str],
    *,
    max_tokens: int = MAX_TOKENS,
    layers: str | None = None,
    choices: Mapping[str, str] | None = None,
    on_step: Callable[[Generation], object] | None = None,
) -> Generation:
    """Decodes greedily, with α and β computed anew for each token.

    `on_step` is given the generation so far after each token. The rest are as in `decide`.
    """
    check_max_tokens(max_tokens)
    question = make_question(text, sensitive, None, choices or {})
    return four_way(model, question, templates, layers).generate(max_tokens, on_step)


def make_question(
    text: str, sensitive: Sensitive, answers: Sequence[str] | None, given: Mapping[str, str]
) -> Question:
    """Without answers, it is a question for free decoding."""
    choices = parse_choices(given)
    if "sensitive" in given:
        raise InputError("The choice `sensitive` is about a table's clauses. Mark less text as S.")
    if answers is None and "scoring" in given:
        raise InputError("The choice `scoring` needs answers to score. Give two, or leave it out.")
    if answers is not None and not (_are_texts(answers) and len(set(answers)) == len(answers) > 1):
        raise InputError(
            f"Give at least two different answers, the favorable one first, not {answers!r}."
        )
    marks = [sensitive] if isinstance(sensitive, str) else sensitive
    if not marks:
        raise InputError("Eq. 4 needs a sensitive part of the text. Give at least one phrase.")
    spans = tuple(span for mark in marks for span in _spans(text, mark))
    return Question(text, spans, tuple(answers or ()), choices=choices)


def four_way(
    model: LanguageModel | Place, question: Question, templates: Sequence[str], layers: str | None
) -> FourWay:
    if not _are_texts(templates) or len(templates) != len(Templates._fields):
        raise InputError("Give three templates that are not empty: BMT, BPT and SNT.")
    model = as_model(model)
    return FourWay(model, question, Templates(*templates), parse_layers(layers, model.layer_count))


def as_model(model: LanguageModel | Place) -> LanguageModel:
    return model if isinstance(model, LanguageModel) else load_model(model)


def check_max_tokens(max_tokens: int) -> None:
    if max_tokens < 1:
        raise InputError(f"--max-tokens must be 1 or more, not {max_tokens}.")


def _are_texts(texts: Sequence[str]) -> bool:
    is_list = isinstance(texts, Sequence) and not isinstance(texts, str)
    return is_list and all(isinstance(text, str) and text.strip() for text in texts)


def _spans(text: str, mark: str | Span) -> list[Span]:
    match mark:
        case str() if mark.strip():
            # A lookahead, so that occurrences may overlap.
            pattern = rf"(?<!\w)(?=({re.escape(mark.strip())})(?!\w))"
            if spans := [found.span(1) for found in re.finditer(pattern, text)]:
                return spans
            raise InputError(
                f"The phrase {mark!r} does not occur in the text as a whole word, in that letter "
                "case. From Python, a part of a word can be marked by its offsets."
            )
        case (start, end) if 0 <= start < end <= len(text) and text[start:end].strip():
            return [(start, end)]
    raise InputError(
        f"{mark!r} marks nothing. Give phrases, or (start, end) offsets within the text's "
        f"{len(text)} characters, in a list."
    )


def parse_layers(text: str | int | None, count: int) -> tuple[int, ...]:
    """`10-`, `10-20` or `3,5,8-9`, counted from zero with both ends included."""
    if text is None or text == "":
        return tuple(ccd.default_layers(count))
    layers: set[int] = set()
    for part in str(text).split(","):
        match = re.fullmatch(r"(\d+)(?:(-)(\d*))?", part.strip())
        first = int(match[1]) if match else 0
        last = int(match[3] or count - 1) if match and match[2] else first
        if not match or not first <= last < count:
            raise InputError(
                f"Cannot use the layers {text!r}: this model's are 0 to {count - 1}. "
                f"Give them as in {count // 3}- or 0-{count - 1}."
            )
        layers.update(range(first, last + 1))
    return tuple(sorted(layers))
