"""Timings drift by a quarter, so two things are timed in turns, and each pair gives a ratio."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(works: Sequence[Callable[[], object]], count: int) -> np.ndarray:
    """Seconds [works, count]. Every other trial takes them in reverse order."""
    times = np.empty((len(works), count))
    for trial in range(count):
        for place in range(len(works))[:: -1 if trial % 2 else 1]:
            times[place, trial] = seconds(works[place])
    return times


def quartiles(values: Sequence[float] | np.ndarray) -> str:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.2f} (quartiles {low:.2f} to {high:.2f})"
