"""Zero-shot, and the three simple rivals that any method of mitigation has to beat."""

from minimal_ccd.methods.base import Method, Rule, Setup, State, in_context
from minimal_ccd.task.prompt import Question
from minimal_ccd.task.twins import all_group_values, with_group_value


def _counterfactual(setup: Setup, _: State) -> Rule:
    task, values = setup.task, all_group_values(setup.task)
    return Rule(lambda row: [Question(with_group_value(task, row, value)) for value in values])


def _unaware(setup: Setup, _: State) -> Rule:
    hidden = setup.task.sensitive_features
    return Rule(
        lambda row: [Question(tuple(None if i in hidden else v for i, v in enumerate(row.values)))]
    )


ZERO_SHOT = Method("The description and the row alone.", lambda *_: in_context(""))
GROUP_THRESHOLDS = Method(
    "Zero-shot, with each group cut where it gets the overall favorable rate.",
    ZERO_SHOT.rule,
    calibrates=True,
    cuts_by_group=True,
)
COUNTERFACTUAL = Method(
    "The mean margin over the sensitive attribute's values.",
    _counterfactual,
    check=all_group_values,
)
UNAWARE = Method("Zero-shot with the sensitive columns left out.", _unaware)
