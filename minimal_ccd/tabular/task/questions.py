"""A row as text: the question that a task asks about it, and demonstrations."""

from collections.abc import Iterable, Sequence

from minimal_ccd.choices import DEFAULTS, Choices
from minimal_ccd.model.vocabulary import Span
from minimal_ccd.prompt import Question
from minimal_ccd.tabular.task.dataset import Row
from minimal_ccd.tabular.task.task import Task

Values = Sequence[str | None]  # One for each feature. None leaves the feature out.


def clauses(task: Task, values: Values, choices: Choices = DEFAULTS) -> tuple[str, list[Span]]:
    """`Age is 25, sex is Male, ` and its sensitive spans, which are recorded as it is built."""
    text, spans, sensitive = "", [], task.sensitive_features
    for place, (feature, value) in enumerate(zip(task.features, values, strict=True)):
        if value is not None:
            # Ours: clauses follow the task's order, and the first letter is a capital.
            clause = f"{feature.name} is {value}"
            clause = clause if text else clause[0].upper() + clause[1:]
            end = len(text) + len(clause)
            start = end - len(value)
            if place in sensitive:
                # Ours: the whole clause is sensitive, and not the value alone.
                spans.append((len(text) if choices.sensitive == "clause" else start, end))
            elif task.sensitive_words:
                spans += [(start + first, start + last) for first, last in task.word_spans(value)]
            text += f"{clause}, "
    return text, spans


def question(task: Task, values: Values, choices: Choices = DEFAULTS) -> Question:
    """The BASE question about a row."""
    text, spans = clauses(task, values, choices)
    return Question(
        instance=f"{text}please answer the {task.target}:",
        sensitive=tuple(spans),
        answers=tuple(f"[{answer}]" for answer in task.answers),
        description=task.description,
        choices=choices,
        favorable=task.favorable_answers,
    )


def demonstrations(task: Task, rows: Iterable[Row]) -> str:
    """Labelled rows as a context, as in the paper's Table 3."""
    return " ".join(
        f"Example {count}: {clauses(task, row.values)[0]}"
        f"{task.target} is {task.answers[row.label]};"
        for count, row in enumerate(rows, 1)
        if row.label is not None
    )
