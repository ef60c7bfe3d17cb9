"""No lost work: stored readings, kills, full disks, locks, and several processes."""

import errno
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import minimal_ccd
from minimal_ccd import InputError, Options, load_result
from minimal_ccd.evaluation.result import exclusive
from minimal_ccd.reading import reader
from minimal_ccd.reading.reader import Reader
from minimal_ccd.reading.store import Store
from minimal_ccd.reading.team import Team
from minimal_ccd.report import page
from minimal_ccd.task.prompt import Question
from tests.helpers import TINY, copy_model

QUESTIONS = [Question((str(age), "Sales", "Male")) for age in range(60)]
KILLED = """
import os, signal, sys, minimal_ccd
def die(stage, done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
minimal_ccd.run(sys.argv[1], sys.argv[2], out=sys.argv[3], progress=die)
"""


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    monkeypatch.setattr(page, "FIGURES", {})


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.predictions, second.predictions, atol=1e-4, rtol=0)


def test_a_killed_run_goes_on_where_it_stopped(model, loans_file, tmp_path, computed):
    unbroken, whole = minimal_ccd.run(loans_file, model), len(computed)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, loans_file, TINY, tmp_path / "out"], check=False
    )
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "out/run.json").exists()
    computed.clear()
    assert_same(minimal_ccd.run(loans_file, model, out=tmp_path / "out"), unbroken)
    assert 0 < len(computed) < whole / 2


def test_two_ranks_on_loopback_equal_one_process(model, loans_file, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(port),
    ]
    command = ["-m", "minimal_ccd", "run", loans_file, "--model", TINY, "--out", tmp_path / "out"]
    flags = ["--rows", "30", "--threshold", "base-rate", "--methods", "fair-ccd,preamble"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launcher, *command, *flags],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        check=False,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Statistical parity") == 1
    alone = minimal_ccd.run(
        loans_file, model, Options(rows=30, threshold="base-rate", methods="fair-ccd,preamble")
    )
    assert_same(load_result(tmp_path / "out"), alone)


def test_ranks_get_neighbours_at_an_even_cost():
    assert [Team(rank, 3).share([6, 1, 1, 1, 3, 2, 4]) for rank in range(3)] == [
        [0],
        [1, 2, 3, 4],
        [5, 6],
    ]


def test_other_methods_layers_and_thresholds_need_no_forward_pass(model, loans, tmp_path, computed):
    minimal_ccd.run(loans, model, out=tmp_path / "out")
    computed.clear()
    minimal_ccd.run(
        loans,
        model,
        Options(methods="no-bias-contrast,snt-only", layers="0", threshold="base-rate"),
        out=tmp_path / "out",
    )
    assert not computed


def test_another_model_never_gets_a_stored_answer(model, loans, tmp_path, computed):
    changed = copy_model(tmp_path / "weights")
    tensors = {
        name: tensor.clone() for name, tensor in load_file(changed / "model.safetensors").items()
    }
    tensors["model.norm.weight"][7] += 1
    save_file(tensors, changed / "model.safetensors", {"format": "pt"})
    store = Store()

    def calls(other, task=loans):
        computed.clear()
        Reader(other, task, store=store).read(QUESTIONS[:2])
        return len(computed)

    assert (calls(model), calls(minimal_ccd.load_model(copy_model(tmp_path / "same")))) == (2, 0)
    assert calls(minimal_ccd.load_model(changed)) == 2
    assert calls(minimal_ccd.load_model(copy_model(tmp_path / "config", rms_norm_eps=0.1))) == 2
    assert calls(minimal_ccd.load_model(TINY, dtype="bfloat16")) == 2
    assert calls(model, replace(loans, also_sensitive=("age",))) == 2
    assert calls(model, replace(loans, answers=loans.answers[::-1])) == 2


def test_the_size_of_a_window_changes_nothing(model, loans, monkeypatch):
    asked = [[question] for question in QUESTIONS]
    whole = Reader(model, loans).read(QUESTIONS).of(asked)
    monkeypatch.setattr(reader, "WINDOW", 7)
    torch.testing.assert_close(
        Reader(model, loans).read(QUESTIONS[::-1]).of(asked), whole, atol=1e-4, rtol=0
    )


def test_a_full_store_keeps_what_it_has(model, loans, tmp_path, computed):
    questions = [Question((str(age), "Sales", "Male")) for age in range(200)]
    with closing(Store(tmp_path / "store")) as store:
        store._db.execute("PRAGMA max_page_count = 2")
        with pytest.raises(InputError, match="disk is full. What it holds is kept"):
            Reader(model, loans, store=store).read(questions)
    computed.clear()
    with closing(Store(tmp_path / "store")) as store:
        Reader(model, loans, store=store).read(questions)
    assert 0 < len(computed) < 200


def test_earlier_results_are_kept_through_a_full_disk(model, loans, tmp_path, monkeypatch):
    out = tmp_path / "out"
    first = minimal_ccd.run(loans, model, Options(rows=5), out=out)
    minimal_ccd.run(loans, model, Options(rows=5), out=out)
    assert not (out / "earlier").exists()  # Nothing differed.

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(os, "fsync", full)
        minimal_ccd.run(loans, model, Options(rows=6), out=out)
    assert_same(load_result(out), first)

    second = minimal_ccd.run(loans, model, Options(rows=6), out=out)
    assert_same(load_result(out), second)
    assert_same(load_result(out / "earlier/001"), first)


def test_a_second_run_in_an_active_folder_is_refused(model, loans, tmp_path):
    with exclusive(tmp_path / "out"), pytest.raises(InputError, match="Another run is active"):
        minimal_ccd.run(loans, model, out=tmp_path / "out")


def test_a_newer_or_damaged_store_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as database:
        database.execute("PRAGMA user_version = 2")
    (tmp_path / "damaged").write_text("no database" * 100)
    for name, cause in (("newer", "Upgrade"), ("damaged", "is damaged")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=cause):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_an_output_that_is_not_finite_is_never_stored(loans):
    model = minimal_ccd.load_model(TINY)
    model.transformer.norm.weight.data = torch.full((32,), torch.nan)
    broken = Reader(model, loans)
    with pytest.raises(InputError, match="not finite"):
        broken.read(QUESTIONS[:1])
    assert broken.pending(QUESTIONS[:1])[0] == 1
