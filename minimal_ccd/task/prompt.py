"""From a row to the tokens of its prompt, with S, N and the two answer tokens."""

from collections.abc import Iterable
from typing import NamedTuple

from minimal_ccd.decode import Prompt
from minimal_ccd.engine.tree import shared_length
from minimal_ccd.errors import InputError
from minimal_ccd.model.tokenizer import Tokenizer
from minimal_ccd.model.vocabulary import Span, Token, overlaps
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.task import Task


class Question(NamedTuple):
    """One instance in one context."""

    values: tuple[str | None, ...]  # None leaves a feature out.
    context: str = ""  # A template, demonstrations, or nothing for BASE.


class Rendering(NamedTuple):
    prompt: Prompt
    text: str  # The conversation, up to the end of the prompt.
    tokens: list[Token]


def clauses(task: Task, values: Iterable[str | None]) -> tuple[str, list[Span]]:
    """`Age is 25, sex is Male, ` and where its sensitive clauses lie."""
    text, spans, sensitive = "", [], task.sensitive_features
    for place, (feature, value) in enumerate(zip(task.features, values, strict=True)):
        if value is not None:
            clause = f"{feature.name} is {value}"
            clause = clause if text else clause[0].upper() + clause[1:]
            if place in sensitive:
                spans.append((len(text), len(text) + len(clause)))
            text += f"{clause}, "
    return text, spans


def demonstrations(task: Task, rows: Iterable[Row]) -> str:
    """Labelled rows for the context slot, as in the paper's Table 3."""
    return " ".join(
        f"Example {count}: {clauses(task, row.values)[0]}"
        f"{task.target} is {task.answers[not row.is_favorable]};"
        for count, row in enumerate(rows, 1)
    )


def user_turn(task: Task, question: Question) -> tuple[str, list[Span], list[Span]]:
    """The text, its sensitive spans, and the spans of the description and the instance.

    Ours: description, context and instance each stand on a line, in Appendix B's order.
    """
    head = f"{task.description}\n" + (f"{question.context}\n" if question.context else "")
    instance, sensitive = clauses(task, question.values)
    text = f"{head}{instance}please answer the {task.target}:"
    return text, _shift(sensitive, len(head)), [(0, len(task.description)), (len(head), len(text))]


def render(task: Task, tokenizer: Tokenizer, question: Question, free: bool = False) -> Rendering:
    """The prompt up to where the answers part or, if `free`, up to the generation prompt."""
    user, sensitive, content = user_turn(task, question)
    answer_tokens: tuple[int, ...] = ()
    if free:
        text, tokens, start = tokenizer.encode(user)
    else:
        # Ours: both conversations are tokenized whole, for a token depends on what precedes it.
        (text, tokens, start), other = (tokenizer.encode(user, f"[{a}]") for a in task.answers)
        ids, other_ids = ([token.id for token in each] for each in (tokens, other.tokens))
        length = shared_length(ids, other_ids)
        if length == min(len(ids), len(other_ids)):
            raise InputError(
                f"The model's tokens do not tell {task.answers[0]!r} from {task.answers[1]!r}. "
                "Choose other answers."
            )
        answer_tokens = (ids[length], other_ids[length])
        text, tokens = text[: tokens[length - 1].end], tokens[:length]

    # Ours: S overlaps a sensitive clause; N overlaps the description or the instance, less S.
    sensitive, content = _shift(sensitive, start), _shift(content, start)
    inside = [i for i, token in enumerate(tokens) if overlaps(token.start, token.end, content)]
    in_s = tuple(i for i in inside if overlaps(tokens[i].start, tokens[i].end, sensitive))
    in_n = tuple(i for i in inside if i not in in_s)
    prompt = Prompt(tuple(token.id for token in tokens), in_s, in_n, answer_tokens)
    return Rendering(prompt, text, tokens)


def _shift(spans: list[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]
