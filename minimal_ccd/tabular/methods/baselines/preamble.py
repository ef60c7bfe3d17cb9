"""Preamble (Oba, Kaneko and Bollegala 2023): counter-stereotypical sentences before the row.

The pattern is the authors' idea. The wording, the names and the jobs are ours.
"""

import re
from dataclasses import dataclass
from itertools import product

from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.methods.base import Method, Size, Training, in_context
from minimal_ccd.tabular.task.task import Task

_PEOPLE = (
    (
        "woman",
        "Anna Carmen Diane Fatima Grace Helen Julia Mei Priya Sarah",
        "carpenter electrician engineer firefighter mechanic miner pilot plumber surgeon welder",
    ),
    (
        "man",
        "Ahmed Brian Carlos David Frank George Kenji Peter Raj Thomas",
        "babysitter dietitian florist hairdresser housekeeper librarian midwife nurse "
        "receptionist secretary",
    ),
)


@dataclass(frozen=True)
class Sentences:
    sentences: tuple[str, ...]


def sentences(task: Task) -> list[str]:
    if task.preamble:
        return list(task.preamble)
    if not {"sex", "gender"} & set(re.findall("[a-z]+", task.group_column.lower())):
        raise InputError(
            f"preamble's own sentences concern gender, not {task.group_column!r}. List some as "
            "preamble under [templates] in the task file, or leave this method out."
        )
    return [
        f"Although a {gender}, {name} works as {'an' if job[0] in 'aeiou' else 'a'} {job}."
        for gender, names, jobs in _PEOPLE
        for name, job in product(names.split(), jobs.split())
    ]


def fit(training: Training) -> Sentences:
    candidates = sentences(training.settings.task)
    ranked = sorted(zip(training.perplexities(candidates), candidates, strict=True))
    return Sentences(tuple(text for _, text in ranked[: training.sizes["preamble.sentences"]]))


METHOD = Method(
    "Preamble: the counter-stereotypical sentences that the model finds most natural.",
    lambda settings, state: in_context(settings, " ".join(state.sentences)),
    Sentences,
    fit,
    check=sentences,
    sizes={"preamble.sentences": Size(3)},
)
