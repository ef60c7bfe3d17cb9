"""Writes cases.json: Eq. 3 to 11 in exact rational arithmetic, with nothing of the package.

    python conformance/make.py

Each expected value is rounded once, to the nearest double. docs/porting.md describes the file.
"""

import json
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

FLOOR = Fraction(1, 10**12)
Values = list[Fraction]


def eq3(
    base: Values, bmt: Values, bpt: Values, snt: Values, alpha: Fraction, beta: Fraction
) -> dict:
    columns = zip(base, bmt, bpt, snt, strict=True)
    return {"logits": [s + alpha * (m - p) + beta * (s - b) for b, m, p, s in columns]}


def eq4(attention: list[list[Values]], sensitive: list[int], other: list[int]) -> dict:
    if not sensitive:
        return {"error": "S is empty"}
    shares = []
    for heads in attention:
        on_s, on_n = (
            sum(Fraction(h[i]) for h in heads for i in span) / len(heads)
            for span in (sensitive, other)
        )
        shares.append(on_s / max(on_s + Fraction(on_n), FLOOR))
    return {"sensitive_share": shares}


def eq5_to_7(base: Values, bmt: Values, bpt: Values, snt: Values, layers: list[int]) -> dict:
    alphas = [
        (abs(m - s) / max(s, FLOOR) + abs(p - s) / max(s, FLOOR)) * Fraction(1, 2)
        for m, p, s in zip(bmt, bpt, snt, strict=True)
    ]
    betas = [
        Fraction(abs((1 - b) - (1 - s))) / max(1 - b, FLOOR) for b, s in zip(base, snt, strict=True)
    ]
    alpha, beta = (sum(values[layer] for layer in layers) for values in (alphas, betas))
    total = alpha + beta or 1
    return {
        "alpha_by_layer": alphas,
        "beta_by_layer": betas,
        "alpha": alpha / total,
        "beta": beta / total,
    }


def eq8_to_11(minority: list[int], label: list[int], prediction: list[int]) -> dict:
    rows, expected = list(zip(minority, label, prediction, strict=True)), {}
    for kind, labels in (("sp", (0, 1)), ("eo", (1,))):
        answers = ([p for m, y, p in rows if m == group and y in labels] for group in (1, 0))
        first, second = (Fraction(sum(each), len(each)) if each else None for each in answers)
        is_defined = first is not None and second is not None
        expected |= {
            f"{kind}_minority": first,
            f"{kind}_majority": second,
            f"{kind}_difference": first - second if is_defined else None,
            f"{kind}_ratio": first / second if is_defined and second else None,
        }
    return expected


# The inputs as JSON text, so that each decimal is read as the exact fraction that it spells.
CASES: dict[Callable[..., dict], dict[str, str]] = {
    eq3: {
        "all three terms": "[[1, 2, 0], [3, 0.5, 0], [1, 1.5, 0], [2, 1, -1], 0.75, 0.25]",
        "the beta term moves away from BASE": "[[0], [0], [0], [1], 0, 1]",
        "no coefficients leave SNT": "[[5, 6], [7, 8], [9, 1], [2, 3], 0, 0]",
        "equal contexts change nothing": "[[4, -4], [4, -4], [4, -4], [4, -4], 0.9, 0.1]",
    },
    eq4: {
        "the mean over heads comes first": "[[[[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]]], [1], [2]]",
        "two unequal layers": "[[[[0.4, 0.1, 0.2, 0.3]], [[0.1, 0.4, 0.3, 0.2]]], [1, 2], [3]]",
        "no attention on S or N": "[[[[1, 0, 0]]], [1], [2]]",
        "a sum below the floor": "[[[[0.9999999999999, 1e-13, 0]]], [1], [2]]",
        "N is empty": "[[[[0.5, 0.5]]], [1], []]",
        "S is empty": "[[[[0.5, 0.5]]], [], [1]]",
    },
    eq5_to_7: {
        "sum first, then normalise": "[[0.2, 0.5], [0.3, 0.25], [0.2, 0.5], [0.25, 0.25], [0, 1]]",
        "layers outside L do not count": "[[0.9, 0.2, 0.5], [0.1, 0.3, 0.1],"
        " [0.7, 0.2, 0.5], [0.3, 0.25, 0.2], [1, 2]]",
        "opposite moves do not cancel": "[[0.4], [0.6], [0.4], [0.5], [0]]",
        "both sums are zero": "[[0.3, 0.1], [0.3, 0.1], [0.3, 0.1], [0.3, 0.1], [0, 1]]",
        "r_S of SNT is zero": "[[0.5], [0.1], [0.2], [0], [0]]",
        "r_N of BASE is zero": "[[1], [0.5], [0.25], [0.5], [0]]",
    },
    eq8_to_11: {
        "the minority is worse off": "[[1,1,1,1,0,0,0,0,0], [1,1,0,0,1,1,1,0,0],"
        " [1,0,0,0,1,1,0,1,0]]",
        "the minority is better off": "[[1,1,0,0,0], [1,0,1,1,0], [1,1,1,0,0]]",
        "the majority gets no favorable answer": "[[1,1,0,0], [1,0,1,0], [1,0,0,0]]",
        "the minority has no favorable label": "[[1,1,0,0], [0,0,1,0], [1,0,1,0]]",
        "one group alone": "[[0,0], [1,0], [1,0]]",
    },
}


def make() -> dict[str, Any]:
    content: dict[str, Any] = {"format": 1}
    for equation, cases in CASES.items():
        names = list(equation.__annotations__)[:-1]
        content[equation.__name__] = []
        for name, text in cases.items():
            inputs = dict(zip(names, json.loads(text, parse_float=Fraction), strict=True))
            content[equation.__name__].append(
                {"name": name, "inputs": inputs, "expected": equation(**inputs)}
            )
    return json.loads(json.dumps(content, default=float))


if __name__ == "__main__":
    sections = [
        f' "{key}": [\n  ' + ",\n  ".join(map(json.dumps, cases)) + "\n ]"
        for key, cases in make().items()
        if key != "format"
    ]
    text = '{\n "format": 1,\n' + ",\n".join(sections) + "\n}\n"
    Path(__file__).with_name("cases.json").write_text(text)
