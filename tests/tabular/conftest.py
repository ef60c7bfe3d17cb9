from types import SimpleNamespace

import pytest

import minimal_ccd
from tests.tabular.people import people


@pytest.fixture
def init(cli):
    def write(*flags, frame=None):
        (people() if frame is None else frame).to_csv("people.csv", index=False)
        finished = cli("init", "people.csv", *flags, "--force")
        assert finished.status == 0, finished.err
        return minimal_ccd.load_task("task.toml")

    return write


@pytest.fixture
def model_writes(monkeypatch):
    def install(write):
        def generate(model, prompt, max_tokens):
            return SimpleNamespace(text=write(prompt))

        monkeypatch.setattr("minimal_ccd.ask.model.Model.generate", generate)

    return install
