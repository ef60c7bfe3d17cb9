"""The model without any mitigation: the BASE context alone."""

from minimal_ccd.methods.base import Scorer, Settings, in_context, stateless


def scorer(settings: Settings) -> Scorer:
    return in_context(settings, "")


METHOD = stateless("The description and the row alone.", scorer)
