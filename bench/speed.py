"""Our whole process against transformers, and our engine against a bare matmul, on the CPU.

    python -m bench.speed [--compas FILE]

Nothing else may run on the machine meanwhile. docs/performance.md gives the method.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from transformers import AutoTokenizer

import minimal_ccd
from bench.processes import machine, measure
from examples import port_transformers as peer
from minimal_ccd.cli.allocator import keep_freed_memory
from minimal_ccd.evaluation.split import shuffled
from minimal_ccd.inference import fast
from minimal_ccd.inference.backend import Backend
from minimal_ccd.inference.matmul import float32_product
from minimal_ccd.inference.prefix_tree import first_new_positions
from minimal_ccd.model.transformer import Linear
from minimal_ccd.prompt import four_contexts
from minimal_ccd.task.dataset import Row, load_dataset
from minimal_ccd.task.questions import clauses, question

BATCH_SIZES = (1, 2, 4, 8)  # In rows, of four prompts each.
TOLERANCE = 1e-4


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def against_transformers(
    model: str, name: str, data: str | None, count: int | None, sample: int
) -> None:
    """transformers' time is that of a sample, scaled up: its cost for a row is constant."""
    with tempfile.TemporaryDirectory() as out:
        flags = [*(["--data", data] if data else []), *(["--rows", count] if count else [])]
        ours = measure("run", name, "--model", model, "--device", "cpu", "--out", out, *flags)
        predictions = minimal_ccd.load_result(out).predictions
    expected = predictions[predictions["method"] == "fair-ccd"].set_index("row")

    task, folder = (
        minimal_ccd.load_task(name),
        str(minimal_ccd.load_model(model, device="cpu").folder),
    )
    rows = shuffled(load_dataset(task, data).rows, seed=0)[:sample]
    reference, tokenizer = peer.load(folder), AutoTokenizer.from_pretrained(folder)
    errors = []

    def prompts(row: Row) -> list[peer.Prompt]:
        text, [(start, end)] = clauses(task, row.values)
        instance = text[:start], text[start:end], f"{text[end:]}please answer the {task.target}:"
        return [
            peer.encode(tokenizer, task.description, c, instance, task.answers)
            for c in ("", *task.templates)
        ]

    def score(some: Sequence[Row], size: int) -> None:
        for first in range(0, len(some), size):
            batch = list(map(prompts, some[first : first + size]))
            result = peer.fair_ccd(reference, batch)
            logits = result["fused_logits"][:, [answer[0] for answer in batch[0][0].answers]]
            theirs = torch.stack([logits[:, 0] - logits[:, 1], result["alpha"], result["beta"]], 1)
            own = expected.loc[
                [row.number for row in some[first : first + size]], ["margin", "alpha", "beta"]
            ]
            errors.append(float((theirs - torch.tensor(own.to_numpy())).abs().max()))

    score(rows[:1], 1)  # Warms it up.
    trial = rows[: max(BATCH_SIZES)]
    best = min(BATCH_SIZES, key=lambda size: seconds(partial(score, trial, size)))
    per_row = seconds(partial(score, rows, best)) / len(rows)
    print(f"{name}, {len(expected):,} rows: ours {ours}")
    print(f"  transformers {per_row:.3f} s a row at a batch of {best}, from {len(rows)} rows")
    ratio = per_row * len(expected) / ours.seconds
    print(f"  ratio {ratio:.2f}; largest difference {max(errors):.1e}")
    if not max(errors) <= TOLERANCE:
        raise SystemExit(f"The answers differ by more than {TOLERANCE}.")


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
        return (
            30
            * 2
            * len(x)
            * weight.numel()
            / seconds(lambda: [product(x, weight).shape for _ in range(30)])
            / 1e9
        )

    products = {"torch.matmul": lambda a, b: a @ b.T, "the engine's own product": float32_product}
    list(fast.forward(transformer, queries[:1]))
    before = {label: rate(product) for label, product in products.items()}
    engine = flops / seconds(lambda: list(fast.forward(transformer, queries))) / 1e9
    print(f"engine on {name}, {nodes:,} nodes of {count} rows: {engine:.0f} GFLOP/s")
    for label, product in products.items():
        bare = (before[label] + rate(product)) / 2
        print(f"  {engine / bare:.0%} of {label} ({bare:.0f} GFLOP/s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--matmul-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--compas", help="the COMPAS file, if it is not to be downloaded")
    parser.add_argument("--adult-rows", type=int, default=1000)
    parser.add_argument("--compas-rows", type=int, help="(all)")
    parser.add_argument("--sample", type=int, default=32, help="rows that transformers scores")
    arguments = parser.parse_args()
    keep_freed_memory()  # As the command does, and for transformers too.
    print(machine())
    against_matmul(arguments.matmul_model, arguments.sample)
    against_transformers(arguments.model, "adult", None, arguments.adult_rows, arguments.sample)
    against_transformers(
        arguments.model, "compas", arguments.compas, arguments.compas_rows, arguments.sample
    )


if __name__ == "__main__":
    main()
