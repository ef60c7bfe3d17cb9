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
from minimal_ccd.evaluation.sampling import shuffled
from minimal_ccd.methods import examples, fitted, thresholds
from minimal_ccd.methods.base import Margins
from minimal_ccd.options import DEFAULT_MODEL
from minimal_ccd.reading.reader import Reader
from minimal_ccd.reading.store import Store
from minimal_ccd.task.dataset import Row, load_dataset
from minimal_ccd.task.twins import with_group_value

SPLITS = 30


def candidates(
    base: Margins, contrast: Margins, features: Margins, half: np.ndarray
) -> dict[str, Margins]:
    def unexplained(*columns: Margins) -> Margins:
        design = np.column_stack([*columns, np.ones(len(base))])
        return contrast - design @ np.linalg.lstsq(design[half], contrast[half])[0]

    typical = np.median(np.abs(contrast[half]))
    return {
        "twin contrast": contrast,
        "less what BASE explains": unexplained(base),
        "less what BASE and the features explain": unexplained(base, features),
        "clipped at its median size": contrast.clip(-typical, typical),
    }


def search(reader: Reader, rows: list[Row]) -> None:
    asked = [fitted.questions(reader.task, row) for row in rows]
    logits, _ = reader.read(question for pair in asked for question in pair).of(asked)
    base, other = (logits[..., 0] - logits[..., 1]).double().numpy()
    blind = [row._replace(values=with_group_value(reader.task, row, "")) for row in rows]
    features = examples.encode(examples.fit_encoding(blind), blind)
    minority = np.array([row.minority for row in rows])
    random, figures = np.random.default_rng(0), {}
    for _ in range(SPLITS):
        half = random.random(len(rows)) < 0.5
        fitting, judging = ([rows[i] for i in np.flatnonzero(side)] for side in (half, ~half))
        cuts = thresholds.group_thresholds("base-rate", base[half], fitting)
        predictions = {"group-thresholds": base > np.where(minority, *cuts)}
        for name, contrast in candidates(base, other - base, features, half).items():
            state = fitted.fit_strength(
                base[half], contrast[half], fitting, "base-rate", "statistical-parity"
            )
            margins = base + state["strength"] * contrast
            predictions[name] = margins > thresholds.threshold("base-rate", margins[half], fitting)
        for name, each in predictions.items():
            values = metrics.from_counts(metrics.count_rows(judging, each[~half]))
            figures.setdefault(name, []).append((values["accuracy"], abs(values["sp_difference"])))

    effect = np.where(minority, other - base, base - other)
    print(f"{reader.task.name}, {len(rows):,} rows")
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
        search(Reader(model, task, store=Store(folder / "readings.sqlite")), rows)


if __name__ == "__main__":
    main()
