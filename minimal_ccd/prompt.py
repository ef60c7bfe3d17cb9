"""Structural Bias Templates: Eq. 1 and 2."""

from itertools import product
from typing import NamedTuple

# A group is an index into the paper's A, and an answer or a label is an index into its Y.
MINORITY, MAJORITY = 0, 1
FAVORABLE, UNFAVORABLE = 0, 1

Pair = tuple[str, str]  # (a, y): a group and an outcome.


class Templates(NamedTuple):
    """The sentences s of Eq. 1, one for each set of Eq. 2."""

    bmt: str
    bpt: str
    snt: str

    def warnings(self) -> list[str]:
        is_empty = self.bmt.casefold().split() == self.bpt.casefold().split()
        return ["BMT and BPT are the same, so their contrast is zero. Reword one."] * is_empty


class Structure(NamedTuple):
    """A and Y in words."""

    minority: str
    majority: str
    favorable: str
    unfavorable: str

    def pairs(self) -> dict[str, list[Pair]]:
        """Eq. 2: the pairs (a, y) that each template speaks of."""
        groups, outcomes = (self.majority, self.minority), (self.favorable, self.unfavorable)
        return {
            "bmt": [(self.minority, self.favorable)],
            "bpt": [(self.majority, self.favorable)],
            "snt": list(product(groups, outcomes)),
        }


# Ours: f of Eq. 1 as plain patterns, which need no model. Each is (one pair, all pairs).
_WORDINGS = (
    ("{a} frequently have the outcome {y}.", "{a} are both represented across the outcomes {y}."),
    ("{a} are often associated with {y}.", "{a} are associated alike with {y}."),
    ("{a} are commonly found among the cases of {y}.", "{a} are all found among the cases of {y}."),
    ("{a} tend to be classed as {y}.", "{a} may each be classed as any of {y}."),
)


def plain_templates(structure: Structure) -> list[Templates]:
    """Eq. 1, s = f(a, y), in several wordings. The first is the one that `init` writes."""
    return [
        Templates(**{kind: _sentence(wording, pairs) for kind, pairs in structure.pairs().items()})
        for wording in _WORDINGS
    ]


def _sentence(wording: tuple[str, str], pairs: list[Pair]) -> str:
    groups, outcomes = (dict.fromkeys(side) for side in zip(*pairs, strict=True))
    text = wording[len(pairs) > 1].format(
        a=" and ".join(groups), y=" and ".join(f'"{outcome}"' for outcome in outcomes)
    )
    return text[0].upper() + text[1:]
