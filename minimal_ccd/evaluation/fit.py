"""Fits methods on rows that are not scored, and keeps the outcome in a file for new rows."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minimal_ccd import ccd
from minimal_ccd.errors import InputError, check_format
from minimal_ccd.evaluation.sampling import Split
from minimal_ccd.methods import METHODS, examples, thresholds
from minimal_ccd.methods.base import Margins, Setup, State, Workbench
from minimal_ccd.options import Options, check_choice, parse_layers
from minimal_ccd.reading import text
from minimal_ccd.reading.reader import Reader
from minimal_ccd.task.dataset import Row
from minimal_ccd.task.prompt import Question
from minimal_ccd.task.task import Task

FORMAT = 1
MORE_ROWS = "Give a larger labelled table as --train, use fewer --rows or --calibration-rows"


class Cuts(NamedTuple):
    """All three are one number, except for `group-thresholds`."""

    minority: float
    majority: float
    neither: float

    def of(self, rows: Sequence[Row]) -> Margins:
        by_group = {True: self.minority, False: self.majority, None: self.neither}
        return np.array([by_group[row.minority] for row in rows])


@dataclass(frozen=True)
class Fit:
    made_for: Mapping[str, str]  # Hashes of the weights, the chat template and the task's prompts.
    threshold: str
    target: str
    sizes: Mapping[str, int]
    layers: tuple[int, ...]
    states: Mapping[str, State]
    cuts: Mapping[str, Cuts]
    fitted_on: Mapping[str, list[int]]  # The table's hash, and the rows that the fit saw.

    def to_json(self) -> str:
        content = asdict(self) | {"cuts": {name: c._asdict() for name, c in self.cuts.items()}}
        return json.dumps({"format": FORMAT} | content, indent=1, ensure_ascii=False) + "\n"

    def check(self, reader: Reader) -> None:
        for part, digest in made_for(reader).items():
            if self.made_for.get(part) != digest:
                raise InputError(
                    f"The saved fit was made for another {part}, so its numbers mean nothing "
                    f"here. Use the same {part}, or fit again."
                )


def load_fit(path: Path) -> Fit:
    """`path` is fit.json, or the folder of the run that wrote it."""
    path = path / "fit.json" if path.is_dir() else path
    remedy = "Give the fit.json of an earlier run."
    try:
        saved = json.loads(path.read_bytes())
        check_format(path, saved.pop("format"), FORMAT)
        cuts = {name: Cuts(**saved["cuts"][name]) for name in saved["states"]}
        return Fit(**saved | {"layers": tuple(saved["layers"]), "cuts": cuts})
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is no saved fit ({error!r}). {remedy}") from error


def made_for(reader: Reader) -> dict[str, str]:
    """What a fit's numbers depend on. The table and its layout are free to change."""
    task, template = reader.task, reader.model.tokenizer.template
    wording = [
        task.description,
        task.target,
        task.answers,
        task.templates,
        [(feature.name, sorted(feature.values.items())) for feature in task.features],
        sorted(task.sensitive_features),
        [(group.condition.terms, group.typical) for group in (task.minority, task.majority)],
    ]
    return {
        "model": reader.model.weights_sha256,
        "chat template": hashlib.sha256(template.source.encode() if template else b"").hexdigest(),
        "task": hashlib.sha256(json.dumps(wording).encode()).hexdigest(),
    }


def check_methods(task: Task, options: Options, names: Sequence[str]) -> None:
    for name in names:
        check_choice("method", name, METHODS)
        METHODS[name].check(task)
        if options.decode == "free" and METHODS[name].calibrates:
            raise InputError(f"{name} cuts a margin, and --decode free has none. Leave one out.")


def rows_wanted(options: Options, names: Sequence[str]) -> tuple[int, int]:
    """How many calibration rows and how many labelled pool rows the methods would like."""
    methods = [METHODS[name] for name in names]
    # A selection threshold sets the same rows aside as that threshold would. Else, in a table so
    # small that the pool meets those rows, two thresholds could not share one selection.
    rules = {options.threshold, options.selection_threshold or "zero"}
    calibrates = rules != {"zero"} or any(method.calibrates for method in methods)
    pools = [options.size(method.pool_size) for method in methods if method.pool_size]
    return options.calibration_rows * calibrates, max(pools, default=0)


def check_split(task: Task, options: Options, names: Sequence[str], split: Split) -> None:
    """Refuses, before any model runs, rows on which these methods could not be fitted."""
    if split.calibration:
        _check_calibration(options, names, split.calibration)
    _check_pool(task, options, names, split.pool)


def _check_calibration(options: Options, names: Sequence[str], rows: Sequence[Row]) -> None:
    if options.threshold == "base-rate":
        thresholds.base_rate(rows)
    for name in names:
        if METHODS[name].calibrates:
            by_label = options.target == "equal-opportunity" and not METHODS[name].cuts_by_group
            if len({row.minority for row in rows if row.is_favorable or not by_label}) < 2:
                raise InputError(
                    f"{name} needs calibration rows of both groups"
                    f"{', with favorable labels' * by_label}. Give more --calibration-rows, or "
                    "such a table as --train."
                )


def _check_pool(task: Task, options: Options, names: Sequence[str], pool: Sequence[Row]) -> None:
    for name in names:
        size, least = METHODS[name].pool_size, METHODS[name].per_cell(options)
        if size and (found := examples.shortfall(task, pool[: options.size(size)], least)):
            remedy = MORE_ROWS if examples.shortfall(task, pool, least) else f"Raise {size}"
            raise InputError(
                f"{name} needs {least} training rows of each group with each label, and its pool "
                f"has {found}. {remedy}, or lower its other sizes with --size."
            )


def make_setup(reader: Reader, options: Options) -> Setup:
    count = reader.model.layer_count
    layers = parse_layers(options.layers, count) if options.layers else ccd.default_layers(count)
    return Setup(reader.task, tuple(layers))


def fit_states(
    reader: Reader, options: Options, names: Sequence[str], split: Split
) -> dict[str, State]:
    def margins(questions: Sequence[Question], stage: str) -> Margins:
        logits, _ = reader.read(questions, stage).of([[question] for question in questions])
        return (logits[0, :, 0].double() - logits[0, :, 1]).numpy()

    bench = Workbench(
        reader.task,
        options,
        split.calibration,
        split.pool,
        margins,
        lambda sentences: text.perplexities(reader, sentences),
    )
    return {name: METHODS[name].fit(bench) for name in names}


def calibrate(name: object, rule: str, margins: Margins, rows: Sequence[Row]) -> Cuts:
    """The cuts of a method, or of one of the study's variants, from its calibration margins."""
    cut = thresholds.threshold(rule, margins, rows)
    if isinstance(name, str) and METHODS[name].cuts_by_group:
        return Cuts(*thresholds.group_thresholds(rule, margins, rows), cut)
    return Cuts(cut, cut, cut)
