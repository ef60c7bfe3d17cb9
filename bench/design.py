"""The search behind fair-ccd-fitted, on the rows that are set aside for design.

    python -m bench.design [--compas FILE] [--store DIR]

800 rows of adult.data and COMPAS's even-numbered rows. Each candidate is fitted on a random half
and judged on the other, 30 times over.
"""

import argparse
from pathlib import Path

import numpy as np

import minimal_ccd
from minimal_ccd import metrics
from minimal_ccd.decode import outcomes
from minimal_ccd.engines import cache
from minimal_ccd.engines.backend import Backend
from minimal_ccd.metrics import MINORITY, Array
from minimal_ccd.model import DEFAULT_MODEL
from minimal_ccd.tabular.evaluation.margins import score
from minimal_ccd.tabular.evaluation.split import shuffled
from minimal_ccd.tabular.methods import fitted, thresholds, zero_shot
from minimal_ccd.tabular.methods.base import Settings
from minimal_ccd.tabular.methods.baselines import vectors
from minimal_ccd.tabular.task.dataset import Row, load_dataset
from minimal_ccd.tabular.task.strata import sides_and_outcomes
from minimal_ccd.tabular.task.task import Task
from minimal_ccd.tabular.task.twins import twin, with_group_values

SPLITS = 30


def candidates(base: Array, contrast: Array, features: Array, half: np.ndarray) -> dict[str, Array]:
    def unexplained(*columns: Array) -> Array:
        design = np.column_stack([*columns, np.ones(len(base))])
        return contrast - design @ np.linalg.lstsq(design[half], contrast[half])[0]

    typical = np.median(np.abs(contrast[half]))
    return {
        "twin contrast": contrast,
        "less what BASE explains": unexplained(base),
        "less what BASE and the features explain": unexplained(base, features),
        "clipped at its median size": contrast.clip(-typical, typical),
    }


def search(backend: Backend, task: Task, rows: list[Row]) -> None:
    settings = Settings(task, backend.model.layer_count, layers=(0,))
    plain = {"": zero_shot.scorer(settings)}
    both = rows + [twin(task, row) for row in rows]
    base, other = score(backend, plain, both, "Scoring")[""].margin.reshape(2, -1)
    blind = [row._replace(values=with_group_values(task, row, [""])) for row in rows]
    features = vectors.encode(vectors.fit_encoding(blind), blind)
    groups, labels = sides_and_outcomes(rows)
    random, figures = np.random.default_rng(0), {}
    for _ in range(SPLITS):
        half = random.random(len(rows)) < 0.5
        fitting = [rows[i] for i in np.flatnonzero(half)]
        cuts = thresholds.group_thresholds("base-rate", base[half], fitting, 2)
        predictions = {"group-thresholds": outcomes(base, np.take(cuts, groups))}
        for name, contrast in candidates(base, other - base, features, half).items():
            both = np.column_stack([base, base + contrast])[half]
            scores = np.stack([both, 0 * both], axis=-1)
            state = fitted.CONTRAST.fit_strength(
                settings, scores, fitting, "base-rate", "statistical-parity"
            )
            margins = fitted.fuse(np.stack([base, base + contrast]), state.strength)
            predictions[name] = outcomes(
                margins, thresholds.threshold("base-rate", margins[half], fitting)
            )
        for name, each in predictions.items():
            values = metrics.from_counts(metrics.count(groups[~half], labels[~half], each[~half]))
            figures.setdefault(name, []).append((values["accuracy"], abs(values["sp_difference"])))

    effect = np.where(groups == MINORITY, other - base, base - other)
    print(f"{task.name}, {len(rows):,} rows")
    print(f"  the majority's value adds {effect.mean():.3f} to a margin (SD {effect.std():.3f})")
    for name, pairs in figures.items():
        print("  {:40} accuracy {:.3f}  |ΔSP| {:.3f}".format(name, *np.mean(pairs, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compas", help="the COMPAS file, if it is not to be downloaded")
    parser.add_argument("--store", type=Path, default=Path("runs"), help="holds TASK-360M/")
    arguments = parser.parse_args()
    model, adult, compas = (
        minimal_ccd.load_model(DEFAULT_MODEL),
        *map(minimal_ccd.load_task, ("adult", "compas")),
    )
    for task, rows in (
        (adult, shuffled(load_dataset(adult, adult.source.train).rows, seed=0)[:800]),
        (
            compas,
            [row for row in load_dataset(compas, arguments.compas).rows if row.number % 2 == 0],
        ),
    ):
        folder = arguments.store / f"{task.name}-360M"
        folder.mkdir(parents=True, exist_ok=True)
        search(Backend(model, cache=cache.Cache(folder / cache.FILE)), task, rows)


if __name__ == "__main__":
    main()
