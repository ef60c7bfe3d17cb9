"""Our speed on the CPU, in float32 and in paired trials.

    python -m bench.speed adult | compas | free | profile [--model NAME] [--rows N] [--data FILE]
    python -m bench.speed release --checkout FOLDER [--rows N]

Nothing else may run on the machine meanwhile. docs/performance.md gives the method.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, AutoTokenizer

import minimal_ccd
from bench import peers
from bench.paired import in_turns, quartiles, seconds
from bench.processes import machine
from examples import port_transformers as port
from minimal_ccd import LanguageModel, Options, Task
from minimal_ccd.cli.allocator import keep_freed_memory
from minimal_ccd.engines import fast
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.matmul import float32_product
from minimal_ccd.engines.text import FreeAnswers
from minimal_ccd.engines.work import Job
from minimal_ccd.model.transformer import Linear, Transformer
from minimal_ccd.prompt import four_contexts
from minimal_ccd.tabular.evaluation.split import shuffled
from minimal_ccd.tabular.task.dataset import Row, load_dataset
from minimal_ccd.tabular.task.questions import clauses, question

TOLERANCE = 1e-4
UNCHECKED = """
from minimal_ccd.cli import main, no_cycle_collection
with no_cycle_collection():
    from minimal_ccd.engines.check import Check
Check.sample = lambda *_: {}
raise SystemExit(main())
"""
# PyTorch's operators, by the first name that they hold. All others are "the rest".
WORK = {
    "_linear_pointwise": "products of the linear layers",
    "scaled_dot_product": "fused attention",
    "index_select": "gathering keys and values",
    "copy_": "copies",
    "::cat": "copies",
}


def against_transformers(given: argparse.Namespace) -> None:
    """One whole run of ours. It stops at even steps for a batch of the peer and a bare product."""
    task, options = minimal_ccd.load_task(given.part), Options(rows=given.rows)
    starting = seconds(
        partial(subprocess.run, [sys.executable, "-c", "import minimal_ccd.cli.run"])
    )
    model = minimal_ccd.load_model(given.model, device="cpu")
    rows = shuffled(load_dataset(task, given.data).rows, seed=0)[: given.rows]
    peer_trial, decisions = careful_peer(model, task, rows, given.batch)
    product_trial, operations = bare_product(model.transformer), count_operations(model.transformer)
    trials, now, paused, run = [], Counter[str](), [0.0], fast.run

    def timed(transformer: Transformer, tokens: list[int], *rest: object) -> object:
        start = time.perf_counter()
        result = run(transformer, tokens, *rest)
        now.update(seconds=time.perf_counter() - start, operations=operations(tokens, rest[2]))
        return result

    def pause(stage: str, done: int, total: int) -> None:
        if done * given.trials >= total * (len(trials) + 1) and now:
            start = time.perf_counter()
            products = {"product": product_trial(float32_product), "theirs": product_trial(linear)}
            trials.append({**now, **products, "peer": peer_trial(len(trials))})
            now.clear()
            paused.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as out, patch.object(fast, "run", timed):
        start, fresh = time.perf_counter(), minimal_ccd.load_model(given.model, device="cpu")
        minimal_ccd.run(task, fresh, options, data=given.data, out=out, progress=pause)
        whole = starting + time.perf_counter() - start - sum(paused)
        ours = minimal_ccd.load_result(out).predictions.query("method == 'fair-ccd'")
    table = pd.DataFrame(trials)
    rates, outside = table.operations / table.seconds, whole - table.seconds.sum()
    ratios = table.peer * len(rows) / (table.operations.sum() / rates + outside)
    expected = ours.set_index("row").loc[list(decisions), ["margin", "alpha", "beta"]]
    error = np.abs(expected.to_numpy() - np.array(list(decisions.values()))).max()
    print(f"{given.model}, {len(rows):,} rows of {task.name}, {len(table)} trials")
    print(f"  ours {whole:,.0f} s, of which {outside:,.0f} s are outside the engine's passes")
    print(f"  the careful peer {table.peer.mean() * len(rows):,.0f} s, within {error:.1e} of ours")
    print(f"  ours against the peer: {quartiles(ratios)}")
    print(f"  GFLOP/s of the engine: {quartiles(rates / 1e9)}")
    print(f"  the engine against a bare product: {quartiles(rates / table['product'])}")
    print(f"  our bare product against the peer's: {quartiles(table['product'] / table.theirs)}")
    if not error <= TOLERANCE:
        raise SystemExit(f"The answers differ by more than {TOLERANCE}.")


def careful_peer(
    model: LanguageModel, task: Task, rows: list[Row], size: int
) -> tuple[Callable[[int], float], dict[int, list[float]]]:
    """What times a batch, in seconds a row, and the rows' decisions that it fills in."""
    tokenizer = AutoTokenizer.from_pretrained(model.folder)

    def prompts(row: Row) -> list[port.Prompt]:
        text, [(start, end)] = clauses(task, row.values)
        instance = text[:start], text[start:end], f"{text[end:]}please answer the {task.target}:"
        encode = partial(port.encode, tokenizer, task.description)
        return [encode(context, instance, task.answers) for context in ("", *task.templates)]

    encoded, decisions = {row.number: prompts(row) for row in rows[:512]}, {}
    theirs = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    peer = peers.careful(theirs, list(encoded.values()))
    # Rows of like length go together, so that little is padded.
    order = sorted(encoded, key=lambda number: len(encoded[number][0].token_ids))
    batches = [order[first : first + size] for first in range(0, len(order), size)]
    np.random.default_rng(0).shuffle(batches)
    peer([encoded[order[0]]])  # Warms it up.

    def trial(number: int) -> float:
        batch, start = batches[number % len(batches)], time.perf_counter()
        decisions.update(zip(batch, peer([encoded[n] for n in batch]).tolist(), strict=True))
        return (time.perf_counter() - start) / len(batch)

    return trial, decisions


def bare_product(model: Transformer) -> Callable[[Callable[..., torch.Tensor]], float]:
    """What measures the operations a second of a product, in the MLP's shape."""
    x = torch.randn(2048, model.config.hidden_size)
    weight = torch.randn(model.config.intermediate_size, model.config.hidden_size)

    def trial(product: Callable[..., torch.Tensor]) -> float:
        elapsed = seconds(lambda: [product(x, weight).shape for _ in range(20)])
        return 20 * 2 * len(x) * weight.numel() / elapsed

    return trial


def count_operations(model: Transformer) -> Callable[[list[int], list[int]], int]:
    """Of a pass. Only the linear layers count, and the last MLP only for the prompts' ends."""

    def weights(module: torch.nn.Module) -> int:
        return sum(each.weight.numel() for each in module.modules() if isinstance(each, Linear))

    every, last = weights(model.layers), weights(list(model.layers.values())[-1].mlp)
    return lambda tokens, ends: 2 * (len(tokens) * (every - last) + len(ends) * last)


def adult_jobs(model: LanguageModel, count: int, has_answers: bool) -> list[Job]:
    task = minimal_ccd.load_task("adult")
    fusion = partial(minimal_ccd.ccd.fair_ccd, layers=range(model.layer_count))
    jobs = []
    for row in shuffled(load_dataset(task).rows, seed=0)[:count]:
        asked = question(task, row.values)
        contexts = four_contexts(
            asked if has_answers else asked._replace(answers=()), task.templates
        )
        jobs.append(Job(tuple(map(model.encode, contexts)), fusion=fusion))
    return jobs


def free_decoding(given: argparse.Namespace) -> None:
    """The reference engine goes row by row, so one row serves for its trial."""
    model = minimal_ccd.load_model(given.model, device="cpu")
    jobs = {bytes(i): job for i, job in enumerate(adult_jobs(model, given.rows, False))}
    work, transformer = FreeAnswers(jobs, model.tokenizer, 32), Backend(model).fast_transformer()
    plain = work.compute_plainly(model, jobs)
    works = (lambda: [*work.compute_fast(transformer, jobs)], plain.__next__)
    times = in_turns(works, min(given.trials, len(jobs)))
    print(f"{given.model}, free decoding of {len(jobs)} rows: {quartiles(times[0])} s")
    print(f"  against the reference engine: {quartiles(times[1] * len(jobs) / times[0])}")


def against_release(given: argparse.Namespace) -> None:
    """Whole processes on Adult: ours, ours without its check, and that of another checkout."""

    def run(checkout: Path, *start: str) -> None:
        with tempfile.TemporaryDirectory() as out:
            flags = "--model", given.model, "--device=cpu", f"--rows={given.rows}", "--out", out
            command = [sys.executable, *start, "run", "adult", *flags]
            subprocess.run(command, cwd=checkout, check=True, capture_output=True)

    here, module = Path(__file__).parents[1], ("-m", "minimal_ccd")
    ways = (here, *module), (here, "-c", UNCHECKED), (given.checkout, *module)
    ours, unchecked, theirs = in_turns([partial(run, *way) for way in ways], given.trials)
    print(
        f"{given.model}, {given.rows} rows: ours {quartiles(ours)} s, theirs {quartiles(theirs)} s"
    )
    print(f"  the check takes {quartiles(ours - unchecked)} s")
    print(f"  without it, our time over theirs: {quartiles(unchecked / theirs)}")


def profile(given: argparse.Namespace) -> None:
    model = minimal_ccd.load_model(given.model, device="cpu")
    sequences = [ids for job in adult_jobs(model, given.rows, True) for ids in job.token_ids]
    transformer, shares = Backend(model).fast_transformer(), Counter[str]()
    list(fast.forward(transformer, sequences[:4]))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        list(fast.forward(transformer, sequences))
    for event in profiler.key_averages():
        kind = next((kind for name, kind in WORK.items() if name in event.key), "the rest")
        shares[kind] += event.self_cpu_time_total
    for kind, own in shares.most_common():
        print(f"{own / shares.total():4.0%}  {kind}")


def main() -> None:
    parts = {
        "adult": (against_transformers, 1000),
        "compas": (against_transformers, None),
        "free": (free_decoding, 32),
        "release": (against_release, 4),
        "profile": (profile, 32),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--trials", type=int, default=11)
    parser.add_argument("--batch", type=int, default=16, help="the peer's rows at a time")
    parser.add_argument("--data", help="the COMPAS file, if it is not to be downloaded")
    parser.add_argument("--checkout", type=Path, help="of the release to compare with")
    given = parser.parse_args()
    if (given.part == "release") != bool(given.checkout):
        parser.error("release and --checkout go together")
    work, rows = parts[given.part]
    given.rows = given.rows or rows
    keep_freed_memory()  # As the command does, and for transformers too.
    logging.getLogger("minimal_ccd").setLevel(logging.ERROR)
    print(machine())
    work(given)


if __name__ == "__main__":
    main()
