"""A model together with the engine that runs it, the cache, and the processes that share it."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from minimal_ccd import decode
from minimal_ccd.ask.model import LanguageModel, Model
from minimal_ccd.engines import matmul
from minimal_ccd.engines.cache import Cache
from minimal_ccd.engines.check import REFERENCE_SHA256, Check
from minimal_ccd.engines.processes import Processes
from minimal_ccd.engines.transformers import TransformersModel
from minimal_ccd.engines.work import Jobs, Values, Work
from minimal_ccd.load.device import enough_memory
from minimal_ccd.load.errors import InputError
from minimal_ccd.transformer import Transformer

log = logging.getLogger(__name__)

T = TypeVar("T")
Progress = Callable[[str, int, int], None]  # A stage's name, the rows done, and their total.
ORIGIN = bytes.fromhex(REFERENCE_SHA256)[:8]  # Of the values that this source makes.


def no_progress(stage: str, done: int, total: int) -> None:
    """The default: a library stays silent."""


@dataclass(frozen=True)
class Backend:
    model: Model
    engine: str = "fast"  # Any other goes row by row, by the model's own `start`.
    cache: Cache = field(default_factory=Cache)
    progress: Progress = no_progress
    processes: Processes = field(default_factory=Processes)
    # The keys of the values that were found in the cache, were stale there, and were computed.
    reused: set[bytes] = field(default_factory=set)
    inherited: set[bytes] = field(default_factory=set)  # Those of them from another origin.
    stale: set[bytes] = field(default_factory=set)
    computed: set[bytes] = field(default_factory=set)

    def fast_transformer(self) -> Transformer | None:
        """If the fast engine is in use. It may hold a copy of the weights, so it is not kept."""
        if self.engine == "fast" and isinstance(self.model, LanguageModel):
            return matmul.with_fast_products(self.model.transformer)
        return None

    def key(self, *content: object) -> bytes:
        """Names a value by all the input that it depends on."""
        return hashlib.sha256(json.dumps([self._identity, *content]).encode()).digest()

    def fetch(self, work: Work, on_progress: Callable[[float], None]) -> Values:
        """Each job's value: from the cache, or else computed and stored as soon as it is ready."""
        with self.processes.stopping_together(), enough_memory(self.model.device):
            if len(set(self.processes.gather(hashlib.sha256(b"".join(work.jobs)).digest()))) > 1:
                raise InputError(
                    "The processes do not ask the same questions of the same model. Give every "
                    "machine the same weights, task, table, options and library versions."
                )
            values = self._stored(work)
            missing = _without(work.jobs, values)
            if fast := self.fast_transformer() if missing else None:
                values |= self._check_fast(fast, work, missing)
            ready = len(values) / len(work.jobs)
            own = {
                key: work.jobs[key] for key in self.processes.share([*_without(work.jobs, values)])
            }
            parts = work.compute_fast(fast, own) if fast else work.compute_plainly(self.model, own)
            on_progress(ready)
            while new := [each for each in self.processes.gather(next(parts, None)) if each]:
                values |= self._store(work, {k: v for own, _ in new for k, v in own.items()})
                on_progress(ready + (1 - ready) * min(done for _, done in new))
        return values

    def log_reuse(self) -> None:
        if self.stale:
            log.warning(
                "%d stored model outputs were made by another version of the reference, whose "
                "numbers differ. They were computed again, and the old ones are kept for it.",
                len(self.stale),
            )
        if self.inherited and self.model.dtype != torch.float32:
            log.warning(
                "%d stored model outputs were made by another version of the reference. A sample "
                "agrees within the rounding of 16 bits, which can hide a small edit. If you made "
                "one, choose another --out.",
                len(self.inherited),
            )
        if self.reused:
            total = len(self.reused) + len(self.computed)
            log.info("Reused %d of %d model outputs from the cache.", len(self.reused), total)

    def _stored(self, work: Work) -> Values:
        """The stored values of each origin whose sample is what the plain path gives now."""
        found, values = self.processes.by_leader(self.cache.get, list(work.jobs)), Values()
        for origin in sorted(found, key=lambda origin: origin != ORIGIN):
            stored = {key: value for key, value in found[origin].items() if key not in values}
            old = {k: job for k, job in work.jobs.items() if k in stored and k not in self.computed}
            error = self._error(work, self._check.sample(work, old, origin), stored, origin)
            if error and origin == ORIGIN:
                raise InputError(
                    f"The stored model outputs differ by {error:.2g} from what the reference gives "
                    "now, although its source is the same. A function was replaced in memory, or "
                    f"a device or library is at fault. Move {self.cache.path} away, or choose "
                    "another --out."
                )
            (self.stale if error else self.reused).update(old)
            if origin != ORIGIN and not error:
                self.inherited.update(old)
            values |= {} if error else stored
        self.stale.difference_update(self.reused)
        return values

    def _check_fast(self, fast: Transformer, work: Work, missing: Jobs) -> Values:
        """Computes a sample first, so that a wrong engine wastes no time and stores nothing."""
        # A user's fusion may magnify rounding without bound, so the plain one stands in for it.
        sample = {
            key: job._replace(fusion=decode.mean_logits) if job.is_own else job
            for key, job in self._check.sample(work, missing, ORIGIN).items()
        }
        self._check.prepare(work, sample)  # First, so that the engine can reuse its memory.
        values = Values()
        for part, _ in work.compute_fast(fast, sample):
            values |= part
        if error := self._error(work, sample, values, ORIGIN):
            raise InputError(
                f"The fast engine differs from the reference by {error:.2g}, which is more than "
                "rounding. If you edited the reference, the fast engine does not follow that edit. "
                "Otherwise the engine or the device is at fault. Use --engine reference."
            )
        return self._store(work, _without(values, [k for k in sample if sample[k].is_own]))

    def _error(self, work: Work, sample: Jobs, values: Values, origin: bytes) -> float:
        """Each process checks on its own device, and all get the worst result."""
        if not sample:
            return 0.0
        error = max(self.processes.gather(self._check.error(work, sample, values)))
        if not error:
            self._check.accept(work, sample, origin)
        return error

    def _store(self, work: Work, values: Values) -> Values:
        wanted = {key: value for key, value in values.items() if key in work.jobs}
        own = [key for key in wanted if work.jobs[key].is_own]
        self.processes.by_leader(self.cache.put, _without(values, own), ORIGIN)
        self.computed.update(values)
        return wanted

    @cached_property
    def _check(self) -> Check:
        return Check(self.model)

    @cached_property
    def _identity(self) -> str:
        """Weights, config and dtype. The engine too, so that each engine can check the other."""
        stated: Any = None
        if isinstance(self.model, TransformersModel):
            stated = self.model.module.config.to_json_string()
        elif isinstance(self.model, LanguageModel):
            # Stored keys spell the config thus. A field that is added must not change them.
            config = self.model.transformer.config
            stated = asdict(config) | {"layer_ids": config.layer_ids}
            del stated["num_hidden_layers"]
            if not config.layer_ids_without_rope:
                del stated["layer_ids_without_rope"]
        parts = [self.model.weights_sha256, stated, str(self.model.dtype), self.engine]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _without(by_key: dict[bytes, T], keys: Iterable[bytes]) -> dict[bytes, T]:
    dropped = set(keys)
    return {key: each for key, each in by_key.items() if key not in dropped}
