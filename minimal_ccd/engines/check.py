"""Compares a row of each side, stored or computed fast, with the reference's plain path.

So an edit to the reference is never ignored, and neither is a fault of the fast engine.
"""

import hashlib
from collections.abc import Hashable
from pathlib import Path

import torch

from minimal_ccd.ask.model import Model
from minimal_ccd.engines.work import Jobs, Values, Work

# A few times the largest error that rounding gave. docs/performance.md has the measurements.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.25, torch.bfloat16: 2.0}


def _hash_reference() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in (*sorted(package.glob("*.py")), *sorted(package.glob("load/*.py"))):
        digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()


REFERENCE_SHA256 = _hash_reference()  # On import, so that it is of the source that runs.


class Check:
    """Remembers what it has seen, so that a run pays for each kind of value once."""

    def __init__(self, model: Model) -> None:
        self._model, self._plain, self._passed = model, Values(), set[Hashable]()

    def sample(self, work: Work, jobs: Jobs, origin: bytes) -> Jobs:
        """The first row of each kind that has not passed yet. `origin` is that of the values."""
        first = {self._kind(work, jobs, key, origin): jobs[key] for key in reversed(jobs)}
        chosen = {id(job) for kind, job in first.items() if kind not in self._passed}
        return {key: job for key, job in jobs.items() if id(job) in chosen}

    def prepare(self, work: Work, sample: Jobs) -> None:
        missing = {key: job for key, job in sample.items() if key not in self._plain}
        for part, _ in work.compute_plainly(self._model, missing):
            self._plain |= part

    def error(self, work: Work, sample: Jobs, values: Values) -> float:
        """The largest difference from the plain path that is beyond rounding, or else zero."""
        self.prepare(work, sample)
        errors = [work.error(job, values[key], self._plain[key]) for key, job in sample.items()]
        largest = float(torch.tensor(errors).nan_to_num(torch.inf, torch.inf).max())
        # A user may let float32 products round as 16 bits do.
        is_rounded = torch.get_float32_matmul_precision() != "highest"
        dtype = torch.bfloat16 if is_rounded else self._model.dtype
        return largest if largest > TOLERANCES.get(dtype, TOLERANCES[torch.float32]) else 0.0

    def accept(self, work: Work, sample: Jobs, origin: bytes) -> None:
        self._passed.update(self._kind(work, sample, key, origin) for key in sample)

    @staticmethod
    def _kind(work: Work, jobs: Jobs, key: bytes, origin: bytes) -> Hashable:
        """Values of one kind come from the same lines of code."""
        prompts, side, _, fusion_name, _ = jobs[key]
        return origin, type(work), fusion_name, len(prompts), prompts[0].choices.heads, side
