"""The wheel as users get it: with the newest libraries that our ranges allow, and no checkout.

`make test-install` runs these. They need the network.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, SMOL, TINY, loan_rows
from tests.tabular.table.writers import WRITERS

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")

    def call(program, *arguments, status=0):
        done = subprocess.run(
            [folder / "env/bin" / program, *map(str, arguments)],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    shutil.copytree(ROOT / "minimal_ccd", folder / "source/minimal_ccd")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source")
    shutil.rmtree(folder / "source")
    call(sys.executable, "-m", "venv", "env")
    # The newest torch would bring gigabytes of CUDA.
    [torch] = re.findall(r"torch==\S+", (ROOT / "requirements.txt").read_text())
    call("pip", "install", "--no-compile", torch, *folder.glob("*.whl"))
    return call


def test_run_needs_neither_transformers_nor_fairlearn(call):
    assert not re.search("transformers|fairlearn", call("pip", "list"))
    assert "8 rows scored" in call("minimal-ccd", "run", "adult", "--rows", 8, "--model", TINY)
    assert "minimal_ccd/py.typed" in call("pip", "show", "--files", "minimal-ccd")


def test_ask(call):
    flags = ("--sensitive", "woman", "--bmt", "a", "--bpt", "b", "--snt", "c", "--model", SMOL)
    out = call("minimal-ccd", "ask", "Hire this woman?", *flags, "--answer=Yes", "--answer=No")
    assert out.split()[0] in ("Yes", "No")


def test_the_readmes_examples(call):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert re.search("Yes|No", call("python", "-c", "\n".join(examples)))


@pytest.mark.parametrize("kind", WRITERS)
def test_init_reads_each_format(call, tmp_path, kind):
    rows = [["age", "job", "sex", "outcome"], *([int(age), *rest] for age, *rest in loan_rows(9))]
    (tmp_path / "table").write_bytes(WRITERS[kind](rows))
    flags = ("--label", "outcome", "--favorable", "yes", "--sensitive", "sex", "--force")
    out = call("minimal-ccd", "init", tmp_path / "table", *flags)
    assert sum(map(int, re.findall(r"(\d+) rows,", out))) == 9
