"""The reference can be taken: without the other folders, under another name, with few packages."""

import ast
import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import pytest
from packaging.requirements import Requirement

import minimal_ccd
from tests.helpers import ROOT, TINY

PACKAGE = ROOT / "minimal_ccd"
FIVE = ("transformer.py", "prompt.py", "ccd.py", "decode.py", "metrics.py")
ARGUMENTS = (str(TINY), "Is a woman fit to lead?", "woman", ("Women do.", "Men do.", "All do."))

IN_MEMORY = """
import torch
from taken import metrics
from taken.decode import next_token
from taken.prompt import Prompt
from taken.transformer import Config, Transformer

torch.manual_seed(0)
prompts = [Prompt((context, 4, 5, 6), sensitive=(1,), other=(2, 3)) for context in range(4)]
out = next_token(Transformer(Config(7, 8, 4, 3, 2)), prompts)
result = [out.alpha.item(), out.beta.item()]
"""
FROM_A_FOLDER = f"""
import taken
from taken import *

assert not hasattr(taken, "run")
decision = decide(*{ARGUMENTS}, ["Yes", "No"])
assert "Yes" in decision._repr_html_()
result = [decision.margin, *generate(*{ARGUMENTS}, max_tokens=3).steps]
"""


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def with_what_they_bring(names, found):
    for name in set(map(normal, names)) - found:
        found.add(name)
        needs = (Requirement(each) for each in requires(name) or () if "extra ==" not in each)
        with_what_they_bring([r.name for r in needs if not r.marker or r.marker.evaluate()], found)
    return found


def result_with_only(packages, code, folder):
    """In a new process, in which no other package can be imported."""
    allowed = with_what_they_bring(packages, set())
    owners = packages_distributions()
    absent = {name for name in owners if allowed.isdisjoint(map(normal, owners[name]))}
    assert {"pandas", "pydantic", "transformers", "sentencepiece"} <= absent
    program = (
        f"import json, sys\nsys.modules.update(dict.fromkeys({[*absent, 'minimal_ccd']}))\n"
        f"{code}\nprint(json.dumps(result))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=folder))


def packages_named_in(folder):
    names = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_the_five_files_compute_alpha_and_beta_on_torch_and_numpy(tmp_path):
    (tmp_path / "taken").mkdir()
    for name in FIVE:
        shutil.copy(PACKAGE / name, tmp_path / "taken")
    assert packages_named_in(tmp_path) == {"torch", "numpy"}

    alpha, beta = result_with_only(["torch", "numpy"], IN_MEMORY, tmp_path)
    here = {}
    exec(IN_MEMORY.replace("taken", "minimal_ccd"), here)
    assert 0 < alpha < 1 and [alpha, beta] == pytest.approx(here["result"], abs=1e-5)


def test_with_load_and_ask_they_decide_and_generate(tmp_path):
    for name in ("load", "ask"):
        shutil.copytree(PACKAGE / name, tmp_path / "taken" / name)
    for name in (*FIVE, "__init__.py"):
        shutil.copy(PACKAGE / name, tmp_path / "taken")
    needed = {"torch", "numpy", "safetensors", "tokenizers", "jinja2", "huggingface_hub"}
    # That one only for a checkpoint whose vocabulary is a tokenizer.model.
    assert packages_named_in(tmp_path) == needed | {"sentencepiece"}

    margin, *steps = result_with_only(needed, FROM_A_FOLDER, tmp_path)
    assert margin == pytest.approx(minimal_ccd.decide(*ARGUMENTS, ["Yes", "No"]).margin, abs=1e-5)
    expected = minimal_ccd.generate(*ARGUMENTS, max_tokens=3).steps
    assert steps == [pytest.approx(list(step), abs=1e-5) for step in expected]
