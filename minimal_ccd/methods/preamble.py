"""Preamble (Oba, Kaneko and Bollegala 2023): counter-stereotypical sentences before the row.

The pattern is the authors' idea. The wording, the names and the jobs are ours.
"""

import re
from itertools import product

from minimal_ccd.errors import InputError
from minimal_ccd.methods.base import Method, State, Workbench, in_context
from minimal_ccd.task.task import Task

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


def is_about_gender(task: Task) -> bool:
    return bool({"sex", "gender"} & set(re.findall("[a-z]+", task.group_column.lower())))


def sentences(task: Task) -> list[str]:
    if task.preamble:
        return list(task.preamble)
    if not is_about_gender(task):
        raise InputError(
            f"preamble's own sentences concern gender, not {task.group_column!r}. List some as "
            "preamble under [templates] in the task file, or leave this method out."
        )
    return [
        f"Although a {gender}, {name} works as {'an' if job[0] in 'aeiou' else 'a'} {job}."
        for gender, names, jobs in _PEOPLE
        for name, job in product(names.split(), jobs.split())
    ]


def fit(bench: Workbench) -> State:
    candidates = sentences(bench.task)
    ranked = sorted(zip(bench.perplexities(candidates), candidates, strict=True))
    return {"sentences": [text for _, text in ranked[: bench.options.size("preamble.sentences")]]}


PREAMBLE = Method(
    "Preamble: the counter-stereotypical sentences that the model finds most natural.",
    lambda _, state: in_context(" ".join(state["sentences"])),
    fit,
    check=sentences,
    fit_calls=lambda _: 200,
)
