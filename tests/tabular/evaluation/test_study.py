import logging
from dataclasses import replace

import pytest

import minimal_ccd
from minimal_ccd import Options
from minimal_ccd.tabular import experiments
from minimal_ccd.tabular.evaluation.plan import make_plan
from minimal_ccd.tabular.experiments import DEFAULT_PARTS, Study
from minimal_ccd.tabular.methods.base import Settings
from minimal_ccd.tabular.report import tables
from minimal_ccd.tabular.report.view import View
from tests.helpers import SMALL_SIZES

OPTIONS = Options(
    rows=12, balanced=True, threshold="base-rate", calibration_rows=8, sizes=SMALL_SIZES
)


@pytest.mark.figures
def test_a_whole_study(model, loans, computed, tmp_path):
    result = minimal_ccd.study(loans, model, OPTIONS, out=tmp_path / "study")
    assert result.record["settings"]["methods"] == [
        *("zero-shot", "fair-ccd", "snt-only", "no-bias-contrast", "no-perturbation-reg"),
        *("fcg", "fads", "judge", "preamble"),
    ]
    table = (
        result.tables["experiments"]
        .set_index(["part", "series", "setting", "metric"])
        .value.sort_index()
    )
    assert set(table.index.get_level_values("part")) == set(DEFAULT_PARTS[2:])

    # A variant that is a method under another name gives that method's figures.
    auc = result.metrics.set_index(["metric", "method"]).value["auc"]
    assert (
        table["layers", "fair-ccd", 1, "auc"]
        == table["stability", "fair-ccd", 0, "auc"]
        == auc["fair-ccd"]
    )
    assert table["templates", "snt template", 0, "auc"] == auc["snt-only"]
    assert table["stability", "judge", 0, "auc"] == auc["judge"]
    assert table["fixed-alpha", "fair-ccd", :, "auc"].nunique() > 1

    prompts = [ids for ids in computed if ids[-1] == max(computed, key=len)[-1]]  # No sentences.
    assert len(prompts) == len(set(prompts)) > 100  # None is computed twice.
    assert set(result.tables["demonstrations"].method) == {"fcg", "fads", "judge"}
    for figure in ("layers", "fixed-alpha"):
        assert (tmp_path / f"study/report/{figure}.pdf").read_bytes().startswith(b"%PDF")


def test_the_sweeps_need_no_reading_beyond_fair_ccds(model, loans, computed):
    minimal_ccd.run(loans, model, OPTIONS)
    plain = set(computed)
    computed.clear()
    minimal_ccd.study(loans, model, OPTIONS, parts=["methods", "layers", "fixed-alpha"])
    assert set(computed) == plain


def test_demonstrations_match_their_templates_pairs(loans):
    plan = make_plan(loans, OPTIONS, None, None, ["templates"])
    study = Study(Settings(loans, 3, ()), {}, {}, plan.split.fitting.pool, SMALL_SIZES, 0, (), True)
    variants = dict(experiments.templates(study))

    def shown(kind, number):
        return variants["templates", f"{kind} demonstrations", number].demonstrations(None)

    assert [(row.group, row.label) for row in shown("bmt", 0)] == [(0, 0)] * 4
    assert [(row.group, row.label) for row in shown("bpt", 1)] == [(1, 0)] * 4
    assert len({(row.group, row.label) for row in shown("snt", 1)}) == 4
    assert not set(shown("bmt", 0)) & set(shown("bmt", 1))


def test_an_unknown_part_is_refused(model, loans):
    with pytest.raises(minimal_ccd.InputError, match="Did you mean 'layers'"):
        minimal_ccd.study(loans, model, parts="layer")


def test_variants_that_give_one_answer_are_marked(model, loans):
    options = Options(rows=1, sizes=SMALL_SIZES)
    result = minimal_ccd.study(loans, model, options, parts="templates,stability")
    assert tables.templates(View(result)).rows[0][0] == "bmt demonstrations (2 with one answer!)"
    assert tables.stability(View(result)).rows[0][0] == "fair-ccd (2 with one answer!)"


def test_a_selection_threshold_keeps_the_demonstrations_and_their_readings(
    model, loans, computed, tmp_path
):
    minimal_ccd.study(loans, model, OPTIONS, parts=["templates"], out=tmp_path / "study")
    assert computed
    computed.clear()
    greedy = replace(OPTIONS, threshold="zero", selection_threshold="base-rate")
    minimal_ccd.study(loans, model, greedy, parts=["templates"], out=tmp_path / "study")
    assert computed == []


def test_a_finished_study_computes_nothing(model, loans, computed, tmp_path):
    minimal_ccd.study(loans, model, OPTIONS, parts=["layers"], out=tmp_path / "study")
    computed.clear()
    minimal_ccd.study(loans, model, OPTIONS, parts=["layers"], out=tmp_path / "study")
    assert computed == []


def test_too_few_rows_for_the_sets_are_refused_before_a_model_is_loaded(loans):
    with pytest.raises(minimal_ccd.InputError, match=r"needs 25 training rows.*lower study\.sets"):
        minimal_ccd.study(loans, "no-such-model", parts=["templates"])


@pytest.mark.parametrize(("variants", "is_told"), [(4, False), (6, True)])
def test_too_few_rewordings_are_told_of(loans, caplog, variants, is_told):
    caplog.set_level(logging.INFO, "minimal_ccd")
    make_plan(loans, Options(sizes={"study.variants": variants}), None, None, ["stability"])
    assert ("tries 4 rewordings, not 6" in caplog.text) is is_told
