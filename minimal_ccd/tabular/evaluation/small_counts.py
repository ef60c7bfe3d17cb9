"""95% intervals that hold for small counts, where a bootstrap's are too narrow or even empty.

A rate gets Clopper and Pearson's exact interval. Sums, differences and ratios of rates combine
those by the method of variance estimates recovery (MOVER; Donner and Zou 2012).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from minimal_ccd.metrics import Array, Mask

TAIL = 0.025


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def rate(count: float, total: float) -> Estimate:
    if not total or math.isnan(count):
        return Estimate(math.nan)
    low = betaincinv(count, total - count + 1, TAIL) if count > 0 else 0
    high = betaincinv(count + 1, total - count, 1 - TAIL) if count < total else 1
    return Estimate(float(count / total), float(low), float(high))


def share(is_counted: Mask, weights: Array | None = None) -> Estimate:
    """Unequal weights count as fewer rows: Kish's effective sample size."""
    if weights is None or not len(weights):
        return rate(is_counted.sum(), len(is_counted))
    total = weights.sum() ** 2 / (weights**2).sum()
    return rate(np.average(is_counted, weights=weights) * total, total)


def difference(first: Estimate, second: Estimate) -> Estimate:
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above)


def ratio(first: Estimate, second: Estimate) -> Estimate:
    """Its ends are the ratios r at which `first` − r × `second` has a limit of zero."""
    if not second.value > 0:
        return Estimate(math.nan)

    def lowest(top: Estimate, bottom: Estimate) -> float:
        product = top.value * bottom.value
        a, c = bottom.high * (2 * bottom.value - bottom.high), top.low * (2 * top.value - top.low)
        return c / (product + math.sqrt(max(0, product**2 - a * c))) if c else 0.0

    inverse = lowest(second, first)
    return Estimate(
        first.value / second.value, lowest(first, second), 1 / inverse if inverse else math.inf
    )


def widened(estimate: Estimate, least: Estimate) -> Estimate:
    """At least as far from its value, on each side, as `least` is from its own.

    `least` holds for small counts and a bootstrap does not, so without it there is no interval.
    """
    value, low, high = estimate
    if math.isnan(value + least.low):
        return Estimate(value)
    below, above = least.value - least.low, least.high - least.value
    return Estimate(value, float(np.fmin(low, value - below)), float(np.fmax(high, value + above)))
