"""Makes the runs behind docs/results.md, and keeps their summaries in bench/results/.

    python -m bench.results NAME... [--compas FILE]

Without names it lists the commands. Runs resume, and those of one task and model share their
readings. Only summaries are kept, because COMPAS's rows may not be distributed.
"""

import argparse
import shutil
from itertools import product
from pathlib import Path

from bench.tables import RESULTS, update_page
from minimal_ccd.cli import main as command

_SUMMARIES = ("run.json", "metrics.csv", "groups.csv", "comparisons.csv", "experiments.csv")
_RIVALS = (
    "--threshold base-rate --methods zero-shot,counterfactual,group-thresholds,fair-ccd-fitted"
)
_TWINS = "--flip-rows 2000"
_STUDY = "--rows 256 --balanced --calibration-rows 64"
_BASELINES = (
    "--selection-threshold base-rate "
    "--size fcg.rounds=5,fcg.rows=40,fads.pool=600,judge.jury=24,judge.candidates=12"
)
_PARTS = {
    "360M-methods": "--parts methods,layers,fixed-alpha",
    "360M-baselines": f"--parts baselines {_BASELINES}",
    "360M-templates": "--parts templates",
    "360M-stability": f"--parts stability --methods fcg,judge {_BASELINES}",
    "1.7B-methods": "--parts methods",
}
# Each name starts with its task and its model's size.
RUNS = {
    "adult-360M-fitted": f"run {_RIVALS},unaware --rows 2000 --calibration-rows 1500 {_TWINS}",
    "compas-360M-fitted": f"run {_RIVALS},unaware --calibration-rows 2600 {_TWINS}",
}
for _task in ("adult", "compas"):
    RUNS[f"{_task}-1.7B-fitted"] = f"run {_RIVALS} {_STUDY} {_TWINS}"
    RUNS[f"{_task}-360M-rivals"] = f"run {_RIVALS},unaware,fair-ccd {_STUDY} --flip-rows 0"
    for (_part, _flags), _rule in product(_PARTS.items(), ("base-rate", "zero")):
        RUNS[f"{_task}-{_part}-{_rule}"] = f"study {_STUDY} --threshold {_rule} {_flags}"


def arguments_of(name: str) -> list[str]:
    task, size = name.split("-")[:2]
    verb, *flags = RUNS[name].split()
    rows = ["--only", "odd"] * (task == "compas")  # The even rows served for design.
    return [verb, task, "--model", f"HuggingFaceTB/SmolLM2-{size}-Instruct", *rows, *flags]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--compas", help="the COMPAS file, if it is not to be downloaded")
    arguments = parser.parse_args()
    if not arguments.names or set(arguments.names) - set(RUNS):
        for name in RUNS:
            state = "done" if (RESULTS / name).exists() else "not run"
            print(f"{name} ({state})\n    minimal-ccd {' '.join(arguments_of(name))}")
        return 2 * bool(arguments.names)
    for name in arguments.names:
        out = Path("runs", "-".join(name.split("-")[:2]))
        data = ["--data", arguments.compas] * bool(arguments.compas and name.startswith("compas"))
        if status := command([*arguments_of(name), *data, "--out", str(out)]):
            return status
        shutil.rmtree(RESULTS / name, ignore_errors=True)
        (RESULTS / name).mkdir()
        for path in (*(out / file for file in _SUMMARIES), out / "report/twins.csv"):
            if path.exists():
                shutil.copy(path, RESULTS / name)
        update_page()
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
