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
