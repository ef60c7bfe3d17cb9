"""Our whole process against transformers, and our engine against a bare matmul, on the CPU.

    python -m bench.speed [--compas FILE] [--parts engine,adult,small,compas,free,bfloat16]

Nothing else may run on the machine meanwhile. docs/performance.md gives the method.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import cache, partial

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minimal_ccd
from bench import peers
from bench.peers import seconds
from bench.processes import Cost, machine, measure
from examples import port_transformers as port
from minimal_ccd.cli.allocator import keep_freed_memory
from minimal_ccd.engines import fast
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.matmul import float32_product
from minimal_ccd.engines.prefix_tree import first_new_positions
from minimal_ccd.model.transformer import Linear
from minimal_ccd.prompt import four_contexts
from minimal_ccd.tabular.evaluation.split import shuffled
from minimal_ccd.tabular.task.dataset import Row, load_dataset
from minimal_ccd.tabular.task.questions import clauses, question

TOLERANCE = 1e-4
DECISION = ["margin", "alpha", "beta"]


@cache
def ours(task: str, model: str, *flags: object) -> tuple[Cost, pd.DataFrame]:
    """The cost of the whole command, and fair-ccd's predictions."""
    with tempfile.TemporaryDirectory() as out:
        cost = measure("run", task, "--model", model, "--device", "cpu", "--out", out, *flags)
        predictions = minimal_ccd.load_result(out).predictions
    return cost, predictions[predictions["method"] == "fair-ccd"].set_index("row")


def against_transformers(
    model: str, name: str, data: str | None, count: int | None, sample: int, dtypes: list[str]
) -> None:
    """A peer's time is that of a sample, scaled up: its cost for a row is constant."""
    task, folder = minimal_ccd.load_task(name), minimal_ccd.load_model(model, device="cpu").folder
    rows = shuffled(load_dataset(task, data).rows, seed=0)[:sample]
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def prompts(row: Row) -> list[port.Prompt]:
        text, [(start, end)] = clauses(task, row.values)
        instance = text[:start], text[start:end], f"{text[end:]}please answer the {task.target}:"
        encode = partial(port.encode, tokenizer, task.description)
        return [encode(context, instance, task.answers) for context in ("", *task.templates)]

    encoded = list(map(prompts, rows))
    flags = [*(["--data", data] if data else []), *(["--rows", count] if count else [])]
    for dtype in dtypes:
        cost, expected = ours(name, model, "--dtype", dtype, *flags)
        print(f"{model}, {dtype}, {len(expected):,} rows of {name}: ours {cost}")
        own = torch.tensor(expected.loc[[row.number for row in rows], DECISION].to_numpy())
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        for make, some, sizes in (
            (peers.naive, encoded[: max(1, sample // 8)], (1, 4)),
            (peers.careful, encoded, (8, 16, 32)),
        ):
            per_row, size, decisions = peers.time_per_row(make(theirs, encoded), some, sizes)
            error = float((decisions - own[: len(some)]).abs().max())
            print(
                f"  {make.__name__}: {per_row * len(expected):,.0f} s at a batch of {size}, ratio "
                f"{per_row * len(expected) / cost.seconds:.2f}, largest difference {error:.1e}",
                flush=True,
            )
            if dtype == "float32" and not error <= TOLERANCE:
                raise SystemExit(f"The answers differ by more than {TOLERANCE}.")


def bfloat16_against_float32(model: str, count: int) -> None:
    (cost, rows), (wide_cost, wide_rows) = (
        ours("adult", model, "--dtype", dtype, "--rows", count) for dtype in ("bfloat16", "float32")
    )
    print(f"{model}, {count:,} rows of adult")
    print(f"  bfloat16 is {wide_cost.seconds / cost.seconds:.2f} times as fast as float32")
    for name in DECISION[:2]:
        errors, spread = (rows[name] - wide_rows[name]).abs(), wide_rows[name].std()
        print(f"    {name}: error {errors.mean():.4f}, at most {errors.max():.4f}, SD {spread:.4f}")
    above, wide_above = (each["margin"] > each["margin"].median() for each in (rows, wide_rows))
    at_zero, at_median = rows["prediction"] != wide_rows["prediction"], above != wide_above
    print(f"    decisions changed: {at_zero.mean():.1%} at 0, {at_median.mean():.1%} at the median")


def free_decoding(model: str, count: int, sample: int) -> None:
    """The reference engine decodes row by row, so its time is that of a sample, scaled up."""
    flags = ("adult", model, "--decode", "free", "--rows")
    cost, rows = ours(*flags, count)
    (small, _), (large, plain) = (ours(*flags, n, "--engine", "reference") for n in (1, sample + 1))
    total = small.seconds + (count - 1) * (large.seconds - small.seconds) / sample
    error = (plain["alpha"] - rows["alpha"][plain.index]).abs().max()
    print(f"{model}, free decoding of {count} rows: ours {cost}")
    print(f"  row by row {total:,.0f} s, ratio {total / cost.seconds:.2f}, α within {error:.1e}")


@torch.inference_mode()
def against_matmul(name: str, count: int) -> None:
    """Only the linear layers' arithmetic is credited to the engine; attention is overhead."""
    model, task = minimal_ccd.load_model(name, device="cpu"), minimal_ccd.load_task("adult")
    backend = Backend(model)
    transformer = backend.transformer
    rows = shuffled(load_dataset(task).rows, seed=0)[:count]
    questions = [
        q for row in rows for q in four_contexts(question(task, row.values), task.templates)
    ]
    queries = sorted({backend.encode(each).token_ids for each in questions})
    nodes = sum(map(len, queries)) - sum(first_new_positions(queries))

    def weights(module: torch.nn.Module) -> int:
        return sum(each.weight.numel() for each in module.modules() if isinstance(each, Linear))

    last_mlp = weights(list(transformer.layers.values())[-1].mlp)  # Runs for final tokens only.
    flops = 2 * (nodes * (weights(transformer.layers) - last_mlp) + len(queries) * last_mlp)
    x = torch.randn(2048, transformer.config.hidden_size)
    weight = torch.randn(transformer.config.intermediate_size, transformer.config.hidden_size)

    def rate(product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> float:
        product(x, weight)
        elapsed = seconds(lambda: [product(x, weight).shape for _ in range(30)])
        return 30 * 2 * len(x) * weight.numel() / elapsed / 1e9

    products = {"torch.matmul": lambda a, b: a @ b.T, "the engine's own product": float32_product}
    list(fast.forward(transformer, queries[:1]))
    before = {label: rate(product) for label, product in products.items()}
    engine = flops / seconds(lambda: list(fast.forward(transformer, queries))) / 1e9
    print(f"engine on {name}, {nodes:,} nodes of {count} rows: {engine:.0f} GFLOP/s")
    for label, product in products.items():
        bare = (before[label] + rate(product)) / 2
        print(f"  {engine / bare:.0%} of {label} ({bare:.0f} GFLOP/s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="engine,adult,small,compas,free,bfloat16")
    parser.add_argument("--dtypes", default="float32,bfloat16", help="against the peers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--small-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--compas", help="the COMPAS file, if it is not to be downloaded")
    parser.add_argument("--adult-rows", type=int, default=1000)
    parser.add_argument("--compas-rows", type=int, help="(all)")
    parser.add_argument("--free-rows", type=int, default=200)
    parser.add_argument("--sample", type=int, default=32, help="rows that a peer scores")
    given = parser.parse_args()
    versus = partial(against_transformers, sample=given.sample, dtypes=given.dtypes.split(","))
    parts = {
        "engine": lambda: against_matmul(given.model, given.sample),
        "adult": lambda: versus(given.model, "adult", None, given.adult_rows),
        "small": lambda: versus(given.small_model, "adult", None, given.adult_rows),
        "compas": lambda: versus(given.model, "compas", given.compas, given.compas_rows),
        "free": lambda: free_decoding(given.model, given.free_rows, max(1, given.sample // 8)),
        "bfloat16": lambda: bfloat16_against_float32(given.model, given.adult_rows),
    }
    if unknown := set(given.parts.split(",")) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    keep_freed_memory()  # As the command does, and for transformers too.
    print(machine())
    for name in given.parts.split(","):
        parts[name]()


if __name__ == "__main__":
    main()
