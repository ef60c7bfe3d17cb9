"""The reference can be taken: without the other folders, under another name, with few packages."""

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

ARGUMENTS = (str(TINY), "Is a woman fit to lead?", "woman", ("Women do.", "Men do.", "All do."))
CODE = f"""
import json, sys
for name in json.loads(sys.argv[1]):
    sys.modules.setdefault(name, None)
import taken
from taken import *
assert not hasattr(taken, "run")
decision = taken.decide(*{ARGUMENTS}, ["Yes", "No"])
assert "Yes" in decision._repr_html_()
print(json.dumps([decision.margin, *taken.generate(*{ARGUMENTS}, max_tokens=3).steps]))
"""


def with_what_they_bring(names, found):
    for name in {re.sub(r"[-_.]+", "-", name).lower() for name in names} - found:
        found.add(name)
        needs = (each for each in requires(name) or () if "extra ==" not in each)
        with_what_they_bring([r.name for r in map(Requirement, needs) if applies(r)], found)
    return found


def applies(requirement):
    return not requirement.marker or requirement.marker.evaluate()


def test_a_copy_under_another_name_gives_the_same_numbers(tmp_path):
    others = shutil.ignore_patterns("porting", "engines", "tabular", "cli", "__pycache__")
    shutil.copytree(ROOT / "minimal_ccd", tmp_path / "taken", ignore=others)
    allowed = with_what_they_bring(
        ["torch", "safetensors", "tokenizers", "sentencepiece", "numpy"], set()
    )
    absent = ["minimal_ccd"] + [
        module
        for module, owners in packages_distributions().items()
        if allowed.isdisjoint(re.sub(r"[-_.]+", "-", owner).lower() for owner in owners)
    ]
    assert {"pandas", "pydantic", "transformers"} <= set(absent)
    command = [sys.executable, "-c", CODE, json.dumps(absent)]
    margin, *steps = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert margin == pytest.approx(minimal_ccd.decide(*ARGUMENTS, ["Yes", "No"]).margin, abs=1e-5)
    expected = minimal_ccd.generate(*ARGUMENTS, max_tokens=3).steps
    assert steps == [pytest.approx(list(step), abs=1e-5) for step in expected]
