"""A model together with the engine that runs it, the cache, and the processes that share it."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import torch

from .. import decode
from ..ask.model import LanguageModel, Model
from ..load.device import enough_memory
from ..load.errors import InputError, log
from ..transformer import Transformer
from . import matmul, source
from .cache import Cache
from .processes import Processes
from .work import Jobs, Part, Perplexities, Values, Work

Progress = Callable[[str, int, int], None]  # A stage's name, the rows done, and their total.

SPLIT = "two bfloat16 parts"
# A few times the largest error that rounding gave. docs/performance.md has the measurements.
TOLERANCES = {"float64": 1e-9, "float32": 1e-3, SPLIT: 5e-3, "float16": 0.25, "bfloat16": 2.0}
_HASHING_BESIDE = ("cuda",)


def no_progress(stage: str, done: int, total: int) -> None:
    """The default: a library stays silent."""


class Backend:
    """Serves one run or one call, of the model as it is at the start. Use it in a `with` block."""

    def __init__(
        self,
        model: Model,
        engine: str = "fast",  # Any other goes row by row, by the model's own engine.
        cache: Cache | None = None,
        progress: Progress = no_progress,
        processes: Processes | None = None,
    ) -> None:
        self.model, self.engine, self.progress = model, engine, progress
        self.cache, self._processes = cache or Cache(), processes or Processes()
        own = model.transformer if isinstance(model, LanguageModel) else None
        self.is_hooked = source.is_changed_in_memory(own) or getattr(model, "is_hooked", False)
        self._fast = own if engine == "fast" and not self.is_hooked else None
        self._checked, self._waiting = set[Hashable](), Values()
        self._reused, self._computed = set[int](), set[int]()
        # Gigabytes take a while, so they are hashed while an accelerator works, and its outputs
        # wait for their keys. A CPU has no core to spare, and transformers may move its weights.
        pool = ThreadPoolExecutor(1)
        self._weights = pool.submit(lambda: model.weights_sha256)
        pool.shutdown(wait=own is None or model.device.type not in _HASHING_BESIDE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vars(self).pop("_fast_copy", None)  # It may hold a copy of the weights.
        self._write()

    @property
    def weights_sha256(self) -> str:
        return self._weights.result()

    @cached_property
    def products(self) -> str:
        """How the linear layers multiply. A user may let float32 products round, as with TF32."""
        if self.model.dtype == torch.float32:
            x = torch.full((64, 64), 1 + 2**-20, device=self.model.device)
            if not torch.equal(x @ torch.eye(64, device=x.device), x):
                return "rounded float32"
            if self._fast and matmul.fastest_linear(self._fast) is matmul.SplitLinear:
                return SPLIT
        return str(self.model.dtype).removeprefix("torch.")

    def fetch(self, work: Work, on_progress: Callable[[float], None]) -> Values:
        """Each job's value: from the cache, or else computed and stored as soon as it is ready."""
        processes = self._processes
        with processes.stopping_together(), enough_memory(self.model.device):
            if processes.size > 1 and len(set(processes.gather(self._key(str([*work.jobs]))))) > 1:
                raise InputError(
                    "The processes do not ask the same questions of the same model. Give every "
                    "machine the same weights, task, table, options and library versions."
                )
            values = processes.gather(self._read([*work.jobs]) if processes.is_leader else {})[0]
            self._reused |= set(map(hash, values)) - self._computed
            missing = {key: job for key, job in work.jobs.items() if key not in values}
            if fast := self._fast_copy if missing else None:
                values |= self._store(work, self._check(fast, work, missing))
            ready = len(values) / len(work.jobs)
            own = {k: missing[k] for k in processes.share([k for k in missing if k not in values])}
            parts = work.compute_fast(fast, own) if fast else work.compute_plainly(own)
            on_progress(ready)
            while new := [each for each in processes.gather(next(parts, None)) if each]:
                values |= self._store(work, _joined(new))
                on_progress(ready + (1 - ready) * min(done for _, done in new))
        return values

    def perplexities(self, sentences: Sequence[str]) -> list[float]:
        """Of each sentence alone, over every token that has one before it."""

        def on_progress(share: float) -> None:
            self.progress("Ranking sentences", round(share * len(sentences)), len(sentences))

        jobs = [Perplexities.job((*self.model.tokenizer.encode_text(s),)) for s in sentences]
        work = Perplexities(self.model, (job for job in jobs if job.prompts[0].answers[0]))
        values = self.fetch(work, on_progress) if work.jobs else {}
        return [json.loads(values.get(work.key(job), "Infinity")) for job in jobs]

    def log_reuse(self) -> None:
        if self.is_hooked:
            log.info("The model has hooks or other changes, so it ran plainly and with no cache.")
        if reused := len(self._reused):
            total = reused + len(self._computed)
            log.info("Reused %d of %d model outputs from the cache.", reused, total)

    @cached_property
    def _fast_copy(self) -> Transformer | None:
        if self._fast and source.RELEASED["replaced"] != source.REPLACED_SHA256:
            raise InputError(
                "A part of the reference that the fast engine replaces has been edited, and the "
                "fast engine does not follow that edit. Use --engine reference."
            )
        return self._fast and matmul.fast_copy(self._fast)

    def _check(self, fast: Transformer, work: Work, jobs: Jobs) -> Values:
        """Compares a row of each side with the plain path first, so that no wrong value is kept."""

        def kind(key: str) -> Hashable:
            """Values of one kind come from the same lines of code."""
            prompts, _, _, name, _, side = jobs[key]
            return type(work).__name__, name, len(prompts), prompts[0].choices.heads, side

        first = {kind(key): jobs[key] for key in reversed(jobs)}
        chosen = {id(job) for each, job in first.items() if each not in self._checked}
        # A user's method may magnify rounding without bound, so the plain one stands in for it.
        sample = {
            key: job._replace(method=decode.mean_logits) if job.is_own else job
            for key, job in jobs.items()
            if id(job) in chosen
        }
        plain = _joined(work.compute_plainly(sample))  # First, so the engine can reuse its memory.
        values = _joined(work.compute_fast(fast, sample))
        errors = [0.0, *(work.error(job, values[key], plain[key]) for key, job in sample.items())]
        own = float(torch.tensor(errors).nan_to_num(torch.inf, torch.inf).max())
        error = max(self._processes.gather(own))  # Each process checks its own device.
        if error > TOLERANCES.get(self.products, TOLERANCES["bfloat16"]):
            raise InputError(
                f"The fast engine differs from the reference by {error:.2g}, which is more than "
                "rounding. If you edited the reference, the fast engine does not follow that edit. "
                "Otherwise the engine or the device is at fault. Use --engine reference."
            )
        self._checked |= first.keys()
        return {key: value for key, value in values.items() if not _is_own(sample, key)}

    def _read(self, keys: Sequence[str]) -> Values:
        found = {key: self._waiting[key] for key in keys if key in self._waiting}
        if not (self.is_hooked or self.cache.is_empty):
            stored = self.cache.get(list(map(self._key, keys)), source.origins(self.engine))
            found |= {key: value for key, value in zip(keys, stored, strict=True) if value}
        return found

    def _store(self, work: Work, values: Values) -> Values:
        self._computed.update(map(hash, values))
        if self._processes.is_leader and not self.is_hooked:
            self._waiting |= {k: value for k, value in values.items() if not _is_own(work.jobs, k)}
            if self._weights.done():
                self._write()
        return {key: value for key, value in values.items() if key in work.jobs}

    def _write(self) -> None:
        if waiting := self._waiting:
            self._waiting = {}
            self.cache.put({self._key(k): v for k, v in waiting.items()}, source.origins()[0])

    def _key(self, key: str) -> bytes:
        """The hash of a JSON list: the model's identity, and then the key's own items."""
        return hashlib.sha256(f'["{self._identity}", {key[1:]}'.encode()).digest()

    @cached_property
    def _identity(self) -> str:
        """Weights, config and arithmetic. The engine too, so that each can check the other."""
        stated: Any = getattr(self.model, "identity", None)
        if isinstance(self.model, LanguageModel):
            # Stored keys spell the config thus. A field that is added must not change them.
            config = self.model.transformer.config
            stated = asdict(config) | {"layer_ids": config.layer_ids}
            del stated["num_hidden_layers"]
            if not config.layer_ids_without_rope:
                del stated["layer_ids_without_rope"]
        parts = [self.weights_sha256, stated, f"torch.{self.products}", self.engine]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _joined(parts: Iterable[Part]) -> Values:
    return {key: value for values, _ in parts for key, value in values.items()}


def _is_own(jobs: Jobs, key: str) -> bool:
    return key in jobs and jobs[key].is_own
