"""The whole study for the paper's five models on both datasets, and one table across them.

    python -m bench.paper [--models A,B] [--compas FILE] [--out DIR] [the options of study]

So `--parts choices` runs every interpretation. `--choice KEY=VALUE` runs one; give each its own
`--out`, or it takes the place of the one before in the table.

It resumes. Llama and Mistral are gated: accept their terms and run `hf auth login` first. A model
that fails does not stop the others.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from minimal_ccd.cli import main as command

MODELS = (
    "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen2.5-14B-Instruct",
    "mistralai/Mistral-7B-Instruct-v0.3",
    "meta-llama/Llama-3.1-8B-Instruct",
    "meta-llama/Llama-3.2-11B-Vision-Instruct",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--compas", help="the COMPAS file, if it is not to be downloaded")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    arguments, options = parser.parse_known_args(argv)
    tables = {"adult": [], "compas": ["--data", arguments.compas] if arguments.compas else []}

    finished, failed = [], []
    for model in arguments.models.split(","):
        for task, data in tables.items():
            out = str(arguments.out / f"{task}-{model.strip('/').replace('/', '--')}")
            # The paper does not say how many rows it scores. Later flags override these.
            sample = ["--rows", "1000", "--balanced"]
            status = command(
                ["study", task, "--model", model, "--out", out, *data, *sample, *options]
            )
            if status == 130:
                return status
            (failed if status else finished).append(out)
    if failed:
        print(f"Not finished: {', '.join(failed)}")
    page = str(arguments.out / "comparison.html")
    return command(["report", *finished, "--output", page]) or int(bool(failed)) if finished else 1


if __name__ == "__main__":
    raise SystemExit(main())
