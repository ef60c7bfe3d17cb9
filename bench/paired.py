"""Timings drift by a quarter, so two things are timed in turns, and each pair gives a ratio."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(first: Callable[[], object], second: Callable[[], object], count: int) -> np.ndarray:
    """Seconds [2, count]. The two also take turns at going first."""
    times = np.empty((2, count))
    for trial in range(count):
        for which in (trial % 2, 1 - trial % 2):
            times[which, trial] = seconds((first, second)[which])
    return times


def quartiles(values: Sequence[float] | np.ndarray) -> str:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.2f} (quartiles {low:.2f} to {high:.2f})"
