"""The model without any mitigation: the BASE context alone."""

from dataclasses import replace

from minimal_ccd.tabular.methods.base import Scorer, Settings, in_context, stateless


def scorer(settings: Settings) -> Scorer:
    return in_context(settings, "")


METHOD = replace(stateless("The description and the row alone.", scorer), has_context=False)
