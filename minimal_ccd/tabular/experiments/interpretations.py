"""Fair-CCD under every combination of choices, each with the zero-shot that it is compared with."""

from itertools import product

from minimal_ccd.prompt import DEFAULTS, VALUES, Choices
from minimal_ccd.tabular.experiments.variant import Study, Variant, Variants
from minimal_ccd.tabular.methods import PAPER, UNMITIGATED, fair_ccd, zero_shot

PART = "choices"
ALL = [Choices(*values) for values in product(*VALUES.values())]  # A setting is a place in this.


def variants(study: Study) -> Variants:
    fixed = {key: study.settings.choices.to_dict()[key] for key in study.fixed_choices}
    for setting, choices in enumerate(ALL):
        is_served = choices.placement != "system" or study.has_system_message
        if choices.is_possible and is_served and fixed.items() <= choices.to_dict().items():
            variant = Variant(PART, PAPER, setting)
            yield variant, fair_ccd.scorer(study.settings._replace(choices=choices))
            unmitigated = study.settings._replace(choices=choices_of(reference(variant)))
            yield reference(variant), zero_shot.scorer(unmitigated)


def choices_of(variant: Variant) -> Choices:
    return ALL[int(variant.setting)]


def reference(variant: Variant) -> Variant:
    """Zero-shot with the same format and scoring. The other choices do not affect it."""
    choices = choices_of(variant)
    plain = DEFAULTS._replace(format=choices.format, scoring=choices.scoring)
    return Variant(PART, UNMITIGATED, ALL.index(plain))
