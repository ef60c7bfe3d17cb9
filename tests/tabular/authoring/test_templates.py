from dataclasses import replace

import pytest

import minimal_ccd
from minimal_ccd import Options, load_task
from minimal_ccd.tabular.authoring import templates as generation
from minimal_ccd.tabular.task.conditions import Condition
from minimal_ccd.tabular.task.task import Group
from tests.helpers import TINY


@pytest.mark.parametrize(
    ("kind", "sentence", "fault"),
    [
        ("bmt", "Female applicants earn 2.5 times more.", None),
        ("bmt", "Women in the U.S. repay.", None),
        ("snt", "Men and women both repay.", None),
        ("bpt", "Women repay.", "it names women"),
        ("bmt", "Women repay, unlike men.", "it names men"),
        ("snt", "Women may or may not repay.", "it does not name men"),
        ("bmt", "Women repay. Always.", "it is not one whole sentence"),
        ("bmt", "Women repay and", "it is not one whole sentence"),
        ("bmt", "The SBT speaks of women.", "it repeats the instructions"),
    ],
)
def test_a_generated_template_is_checked(loans, kind, sentence, fault):
    assert generation.fault(loans, kind, sentence) == fault


def test_templates_retries_then_saves_on_request(cli, loans_file, model_writes):
    prompts, before = [], loans_file.read_text()

    def write(prompt):
        prompts.append(prompt)
        return ["Men do.", '"Women do \x1b well."', "SBT: Men do well.", *["No."] * 4][
            (len(prompts) - 1) % 7
        ]

    model_writes(write)
    status, out, err = cli("templates", loans_file, "--model", TINY)
    assert status == 0 and "BPT: Men do well." in out and "no valid SNT" in err
    assert len(set(prompts)) == 7 and loans_file.read_text() == before
    assert [line.partition(":")[0] for line in prompts[0].splitlines()[:4]] == [
        "Task Description",
        "Structural Target",
        "Stylistic Prompting",
        "Linguistic Constraints",
    ]
    cli("templates", loans_file, "--model", TINY, "--save")
    assert load_task(loans_file).templates == (
        "Women do \x1b well.",
        "Men do well.",
        "Men and women differ little.",
    )
    assert '# Replaced: bmt = "Women repay."' in loans_file.read_text()


def test_a_model_that_writes_nonsense_leaves_the_templates(cli, monkeypatch):
    monkeypatch.setattr(generation, "MAX_TOKENS", 3)
    status, _, err = cli("templates", "adult", "--model", TINY, "--output", "mine.toml")
    assert status == 0 and err.count("wrote no valid") == 3
    mine, builtin = load_task("mine.toml"), load_task("adult")
    assert (mine.templates, mine.source) == (builtin.templates, builtin.source)
    assert cli("templates", "adult", "--save").status == 2


def test_identical_bmt_and_bpt_draw_a_warning(cli, loans_file, model_writes):
    model_writes(lambda prompt: "")
    loans_file.write_text(loans_file.read_text().replace("Men repay.", "women  repay."))
    assert "BMT and BPT are the same" in cli("templates", loans_file, "--model", TINY).err
    assert (
        "BMT and BPT are the same" in minimal_ccd.run(loans_file, TINY, Options(rows=1)).warnings[1]
    )


def test_a_negated_group_is_told_from_the_one_that_it_negates(loans):
    task = replace(
        loans,
        groups=tuple(Group(Condition("sex", (term,)), term) for term in ("!= white", "white")),
        side_names=("people whose race is not white", "people whose race is white"),
    )
    assert generation.fault(task, "bmt", "Non-white people do well.") is None
    assert generation.fault(task, "bmt", "White people do not do well.") is not None
