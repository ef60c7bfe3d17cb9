"""A result, as the interpreter and a notebook show it."""

from dataclasses import replace

import pytest

import minimal_ccd
from minimal_ccd import Options
from minimal_ccd.tabular.report.verdicts import verdicts
from minimal_ccd.tabular.report.view import View
from tests.helpers import ROOT

HOSTILE = '<img src=x onerror="document.title=1"> $5 or $6\x1b[2J\u202e\nnext'
SHOWN = '<img src=x onerror="document.title=1"> $5 or $6\\x1b[2J\\u202e'


@pytest.fixture
def result(model, loans):
    groups = (replace(loans.groups[0], name=HOSTILE), loans.groups[1])
    task = replace(loans, name=HOSTILE, groups=groups, side_names=(HOSTILE, "men"))
    return minimal_ccd.run(task, model, Options(threshold="rate=0.5", calibration_rows=20))


def test_the_repr_is_four_lines_with_the_verdict(result):
    title, verdict, methods, tables = repr(result).split("\n")
    assert title.startswith(f"Result of {SHOWN}\\nnext with llama: 100 rows scored")
    assert "ΔSP" in verdict and "zero-shot, fair-ccd" in methods and "predictions" in tables
    assert len(repr(result)) < 1000 and "\x1b" not in repr(result)


@pytest.mark.parametrize("folder", ["1/run", "1/free", "2/run", "2/free", "2/choices"])
def test_an_earlier_releases_result_can_be_shown(folder):
    result = minimal_ccd.load_result(ROOT / "tests/stored" / folder)
    assert repr(result).count("\n") == 3 and "<td" in result._repr_html_()


def test_a_notebook_shows_the_verdict_and_the_table_in_its_own_colours(result, page):
    colours = """[...new Set([...document.querySelectorAll("body *")].map(e => getComputedStyle(e))
        .map(style => `${style.color} on ${style.backgroundColor}`))]"""
    page.set_viewport_size({"width": 360, "height": 800})
    for colour in ("rgb(17, 17, 17)", "rgb(238, 238, 238)"):
        page.set_content(f'<body style="color: {colour}">{result._repr_html_()}')
        assert page.evaluate(colours) == [f"{colour} on rgba(0, 0, 0, 0)"]
    text = page.inner_text("body > .tex2jax_ignore.mathjax_ignore")
    assert text == page.inner_text("body") and text.startswith(SHOWN)
    assert verdicts(View(result))[-1] in text and not page.query_selector("img")
    assert page.locator("tbody").first.locator("td.text").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
