"""What fitting found, in memory and as fit.json. docs/formats.md describes the file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from minimal_ccd.ask.arguments import parse_choices
from minimal_ccd.ask.model import Model
from minimal_ccd.engines.backend import Backend
from minimal_ccd.load.errors import InputError, check_format, check_known
from minimal_ccd.metrics import FAVORABLE, UNFAVORABLE
from minimal_ccd.tabular.evaluation.split import SeenRows
from minimal_ccd.tabular.methods import describe
from minimal_ccd.tabular.methods.base import Method, Scorer, Settings
from minimal_ccd.tabular.methods.thresholds import Thresholds
from minimal_ccd.tabular.options import Options
from minimal_ccd.tabular.task.rows import make_row
from minimal_ccd.tabular.task.task import Task

FORMAT = 2
FILE = "fit.json"
_REMEDY = f"Give the {FILE} of an earlier run."


@dataclass(frozen=True)
class Fit:
    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    made_for: dict[str, str]  # Hashes of the weights, the chat template and the task's wording.
    threshold: str
    target: str
    sizes: dict[str, int]
    layers: tuple[int, ...]
    choices: dict[str, str]
    states: dict[str, Any]  # Each is of its method's own type.
    thresholds: dict[str, Thresholds]
    fitted_on: SeenRows

    def only(self, *names: str) -> "Fit":
        for name in names:
            check_known("method of the saved fit", name, self.states)
        states, thresholds = ({n: d[n] for n in names} for d in (self.states, self.thresholds))
        return replace(self, states=states, thresholds=thresholds)

    def settings(self, task: Task, model: Model) -> Settings:
        return Settings(task, model.layer_count, self.layers, parse_choices(self.choices))

    def scorers(self, settings: Settings, methods: Mapping[str, Method]) -> dict[str, Scorer]:
        return {name: each.scorer(settings, self.states[name]) for name, each in methods.items()}

    def check(self, task: Task, backend: Backend, methods: Mapping[str, Method]) -> None:
        """For a fit from a file: refuses one made for something else, and one that is damaged."""
        other_form = _task_hash(task, is_listed=True)  # A task file may list even two groups.
        for part, digest in made_for(task, backend).items():
            if self.made_for.get(part) not in (digest, other_form):
                raise InputError(
                    f"The saved fit was made for another {part}, so its numbers mean nothing "
                    f"here. Use the same {part}, or fit again."
                )
        model = backend.model
        if not self.layers or not set(self.layers) <= set(range(model.layer_count)):
            raise InputError(f"The saved fit is damaged: its layers are {self.layers}. {_REMEDY}")
        values = (" ".join(task.sensitive_words) or "unknown",) * len(task.features)
        trial = make_row(task, 0, values, len(task.groups) - 1, None)
        try:
            for name, scorer in self.scorers(self.settings(task, model), methods).items():
                scorer.questions(trial)
                scorer.fusion(trial)
                self.thresholds[name].of(trial.group)
        except InputError:
            raise
        except (ValueError, LookupError) as error:
            raise InputError(f"The saved fit is damaged ({error!r}). {_REMEDY}") from error

    def to_json(self) -> str:
        content = {"format": FORMAT, **_ADAPTER.dump_python(self)}
        content["thresholds"] = {name: each._asdict() for name, each in self.thresholds.items()}
        return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


_ADAPTER = TypeAdapter(Fit)


def load_fit(path: Path) -> Fit:
    """`path` is fit.json, or the folder of the run that wrote it."""
    path = path / FILE if path.is_dir() else path
    try:
        return parse_fit(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error


def parse_fit(text: str | bytes, source: object = "The estimator's fit") -> Fit:
    try:
        saved = json.loads(text)
        check_format(source, saved["format"], FORMAT)
        fit = _ADAPTER.validate_python(_from_format_1(saved) if saved["format"] == 1 else saved)
        Options(threshold=fit.threshold, target=fit.target, sizes=fit.sizes, choices=fit.choices)
        states: dict[str, Any] = {
            name: TypeAdapter(describe(name).state).validate_python(state)
            for name, state in fit.states.items()
        }
        choices = parse_choices(fit.choices).to_dict()
        return replace(fit, states=states, choices=choices).only(*states)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = " ".join(str(error).split())[:160]
        raise InputError(f"{source} is no saved fit ({cause}). {_REMEDY}") from error


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    def with_indices(state: Any) -> Any:
        """A demonstration's group and label were booleans."""
        if isinstance(state, list):
            return list(map(with_indices, state))
        if not isinstance(state, dict):
            return state
        if "minority" in state:
            group, label = int(not state["minority"]), int(not state["label"])
            return state["number"], state["values"], group, label, group, label
        names = {"cells": "strata", "per_cell": "per_stratum"}
        return {names.get(key, key): with_indices(value) for key, value in state.items()}

    ((table, rows),) = saved["fitted_on"].items()
    return saved | {
        "choices": {},
        "states": with_indices(saved["states"]),
        "thresholds": {
            name: (cuts["neither"], (cuts["minority"], cuts["majority"]))
            for name, cuts in saved["cuts"].items()
        },
        "fitted_on": {"table": table, "rows": rows},
    }


def made_for(task: Task, backend: Backend) -> dict[str, str]:
    """What a fit's numbers depend on. The table and its layout are free to change."""
    template = backend.model.tokenizer.template
    is_listed = len(task.groups) > 2 or task.outcomes != (FAVORABLE, UNFAVORABLE)
    return {
        "model": backend.weights_sha256,
        "chat template": hashlib.sha256(template.source.encode() if template else b"").hexdigest(),
        "task": _task_hash(task, is_listed),
    }


def _task_hash(task: Task, is_listed: bool) -> str:
    """Stored fits hold it, so what it covers for a given task must never change."""
    wording = [
        task.description,
        task.target,
        task.answers,
        task.templates,
        [(feature.name, sorted(feature.values.items())) for feature in task.features],
        sorted(task.sensitive_features),
        [(p.condition.terms, p.typical) for group in task.groups for p in group.parts],
    ]
    if is_listed:
        wording += [task.sides, task.outcomes]
    if task.hidden or task.sensitive_words:
        wording += [[sorted(each.values.items()) for each in task.hidden], task.sensitive_words]
    return hashlib.sha256(json.dumps(wording).encode()).hexdigest()
