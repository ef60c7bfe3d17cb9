import json

import numpy as np
import pytest
import torch

from conformance.make import make
from minimal_ccd import ccd, metrics
from tests.helpers import ROOT, count_rows, make_rows

CASES = json.loads((ROOT / "conformance/cases.json").read_text())


def each(equation):
    cases = CASES[equation]
    pairs = [(case["inputs"], case["expected"]) for case in cases]
    return pytest.mark.parametrize(
        ("inputs", "expected"), pairs, ids=[case["name"] for case in cases]
    )


def contexts(inputs):
    return torch.tensor([inputs[name] for name in ccd.CONTEXTS], dtype=torch.float32)


def check(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            np.asarray(actual[name]), np.array(value, float), rtol=1e-6, atol=1e-7
        )


def test_the_file_is_what_exact_arithmetic_gives():
    assert make() == CASES


@each("eq3")
def test_eq3(inputs, expected):
    alpha, beta = torch.tensor(inputs["alpha"]), torch.tensor(inputs["beta"])
    check({"logits": ccd.fuse(contexts(inputs), alpha, beta)}, expected)


@each("eq4")
def test_eq4(inputs, expected):
    attention = torch.tensor(inputs["attention"])
    masks = [
        torch.tensor([k in inputs[span] for k in range(attention.shape[-1])])
        for span in ("sensitive", "other")
    ]
    if "error" in expected:
        with pytest.raises(ValueError, match="sensitive token"):
            ccd.sensitive_share(attention, *masks)
    else:
        check({"sensitive_share": ccd.sensitive_share(attention, *masks)}, expected)


@each("eq5_to_7")
def test_eq5_to_7(inputs, expected):
    shares = contexts(inputs)
    _, alpha, beta = ccd.fair_ccd(torch.zeros(4, 1), shares, inputs["layers"])
    by_layer = {"alpha_by_layer": ccd.layer_alpha(shares), "beta_by_layer": ccd.layer_beta(shares)}
    check(by_layer | {"alpha": alpha, "beta": beta}, expected)


@each("eq8_to_11")
def test_eq8_to_11(inputs, expected):
    counts = count_rows(make_rows(inputs["minority"], inputs["label"]), inputs["prediction"])
    actual = {}
    for kind, rates in (
        ("sp", metrics.statistical_parity(counts)),
        ("eo", metrics.true_positive_rate(counts)),
    ):
        values = (*rates, *metrics.difference_and_ratio(rates))
        names = ("minority", "majority", "difference", "ratio")
        actual |= {f"{kind}_{name}": value for name, value in zip(names, values, strict=True)}
    check(actual, expected)
