"""In each precision, checks every family on a device, and times us against transformers there.

    python -m bench.gpu_check [--device auto] [--rows N] [--dtypes float32,bfloat16,float16]

It needs no network. The timed model has random weights in Qwen2.5-7B's shape. They take 15 GB in 16
bits. In float32 they take 45 GB, as ours stay in bfloat16 and the peer's are widened. On a CPU the
shape is small, so the times there say nothing.
"""

import argparse
import json
import logging
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from minimal_ccd.engines.outputs import AnswerOutputs
from transformers import AutoModelForCausalLM, Qwen2Config

import minimal_ccd
from bench import peers
from bench.paired import in_turns, quartiles
from examples.port_transformers import Prompt as TheirPrompt
from minimal_ccd import Options, ccd, decode
from minimal_ccd.engines import check
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.work import Job
from minimal_ccd.load.checkpoint import parameter_name
from minimal_ccd.load.config import parse_config
from minimal_ccd.load.device import choose_device, choose_dtype
from minimal_ccd.prompt import Prompt
from minimal_ccd.tabular.task.dataset import load_table
from minimal_ccd.transformer import Transformer

GOLDEN = Path(__file__).parents[1] / "tests/golden"
# In 16 bits, two to three times the largest error on a CPU.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.3, "float16": 0.04}
TRIALS, BATCHES = 5, (32, 128)
QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
SMALL = {"vocab_size": 1024, "hidden_size": 224, "intermediate_size": 512, "num_hidden_layers": 3}


def golden_error(folder: Path, device: str, dtype: str) -> float:
    """The largest error in margin, α and β, of `explain` and of both engines, and in generating."""
    golden, task = json.loads((folder / "golden.json").read_text()), minimal_ccd.load_task("adult")
    model = minimal_ccd.load_model(folder, device=device, dtype=dtype)
    names, first = ("margin", "alpha", "beta"), load_table(task, None).columns
    frame = pd.DataFrame({name: cells[:1] for name, cells in first.items()})
    options = Options(methods="fair-ccd", max_tokens=len(golden["steps"]), decode="free")
    task = replace(task, source=replace(task.source, train=None))
    explained = minimal_ccd.explain(task, 0, model, options, data=frame, generate=True).to_dict()
    errors = [abs(explained[name] - golden[name]) for name in names]
    # In 16 bits a near tie may give another token, after which no step is the golden one. There the
    # run's own check compares the fast engine's steps with the plain path's.
    is_exact = dtype == "float32"
    for ours, theirs in zip(explained["steps"], golden["steps"], strict=True) if is_exact else ():
        errors += [abs(ours[name] - theirs[name]) for name in theirs]
    mean_alpha = sum(step["alpha"] for step in golden["steps"]) / len(golden["steps"])
    for engine in ("fast", "reference"):
        run = minimal_ccd.run(task, model, Options(methods="fair-ccd", engine=engine), data=frame)
        errors += [abs(run.predictions[name][0] - golden[name]) for name in names]
        free = minimal_ccd.run(task, model, replace(options, engine=engine), data=frame)
        errors += [abs(free.predictions["alpha"][0] - mean_alpha)] if is_exact else []
    return float(torch.tensor(errors).max())


def adult_like_prompts(count: int, vocabulary: int) -> list[list[Prompt]]:
    """Random ids with Adult's lengths: a shared description, a template, and a row's own tokens."""
    draw = random.Random(0)

    def ids(length: int) -> tuple[int, ...]:
        return tuple(draw.randrange(vocabulary) for _ in range(length))

    start, contexts = ids(64), [(), ids(12), ids(12), ids(12)]
    return [
        [
            Prompt(head + own, (len(head) + 25, len(head) + 26), tuple(range(24, 64)), ((1,), (2,)))
            for head in (start + context for context in contexts)
        ]
        for own in (ids(draw.randint(44, 52)) for _ in range(count))
    ]


def timing(device: torch.device, dtype: torch.dtype, count: int) -> float:
    """Prints the times, and returns the largest difference between our margins and the peer's."""
    shape = QWEN_7B | (SMALL if device.type == "cpu" else {})
    config = Qwen2Config(**shape)
    torch.manual_seed(0)
    stored = torch.bfloat16 if dtype == torch.float32 else dtype  # As a real checkpoint is loaded.
    with device:
        theirs = AutoModelForCausalLM.from_config(config, dtype=stored).eval()
    with torch.device("meta"):
        transformer = Transformer(parse_config(config.to_dict()), dtype)
    weights = {parameter_name(k, transformer.config): v for k, v in theirs.state_dict().items()}
    transformer.requires_grad_(False).load_state_dict(weights, assign=True)
    for weight in theirs.parameters():  # `to` would also round RoPE's frequencies to 16 bits.
        weight.data = weight.data.to(dtype)
    # Only the transformer is used. The rest stands in for a tokenizer and the weights' hash.
    model = replace(minimal_ccd.load_model(GOLDEN / "qwen2", device="cpu"), transformer=transformer)

    rows = adult_like_prompts(count, shape["vocab_size"])
    fusion = partial(ccd.fair_ccd, layers=ccd.default_layers(model.layer_count))

    def ours() -> torch.Tensor:
        backend, jobs = Backend(model), [Job(tuple(row)) for row in rows]
        work = AnswerOutputs.of(backend, jobs)
        outputs = work.outputs(backend.fetch(work, lambda _: None), jobs)
        return decode.margin(decode.fuse_answers(outputs, fusion).logits)

    same = [
        [TheirPrompt([*p.token_ids], [*p.sensitive], [*p.other], [[1], [2]]) for p in row]
        for row in rows
    ]
    peer = partial(peers.in_batches, peers.careful(theirs, same), same)
    works = [ours, *(partial(peer, size) for size in BATCHES)]
    margins, *decisions = (work() for work in works)  # A library may plan for each new shape.
    first, *rest = in_turns(works, TRIALS)
    print(f"  {count} rows, hidden size {shape['hidden_size']}, in {TRIALS} trials")
    print(f"  ours, with its check: {quartiles(1000 * first / count)} ms a row")
    for size, times in zip(BATCHES, rest, strict=True):
        print(f"  against the careful peer at a batch of {size}: {quartiles(times / first)}")
    return float((torch.stack(decisions)[..., 0] - margins).abs().max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--dtypes", default=",".join(TOLERANCES))
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, torch {torch.__version__}")
    folders, passed = sorted(path.parent for path in GOLDEN.glob("*/golden.json")), []
    for dtype in arguments.dtypes.split(","):
        print(dtype)
        for folder in folders:
            error = golden_error(folder, str(device), dtype)
            passed.append(error <= TOLERANCES[dtype])
            print(f"  {folder.name}: largest error {error:.1e}{'' if passed[-1] else ', FAILED'}")
        error = timing(device, choose_dtype(dtype), arguments.rows)
        passed.append(error <= check.TOLERANCES[choose_dtype(dtype)])
        print(f"  margins within {error:.1e} of the peer's{'' if passed[-1] else ', FAILED'}")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    logging.getLogger("minimal_ccd").setLevel(logging.ERROR)  # One row draws many warnings.
    raise SystemExit(main())
