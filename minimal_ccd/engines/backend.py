"""A model together with the engine that runs it, the cache, and the processes that share it."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import TypeVar

from minimal_ccd import decode
from minimal_ccd.decode import LastToken
from minimal_ccd.engines import fast, matmul
from minimal_ccd.engines.cache import Cache
from minimal_ccd.engines.processes import Processes
from minimal_ccd.errors import InputError
from minimal_ccd.language_model import LanguageModel
from minimal_ccd.model.checks import check_tokens
from minimal_ccd.model.device import enough_memory
from minimal_ccd.model.transformer import Transformer
from minimal_ccd.prompt import Ids, Prompt, Question, encode

Job = TypeVar("Job")
Values = dict[bytes, bytes]  # By cache key.
Progress = Callable[[str, int, int], None]  # A stage's name, the rows done, and their total.


def no_progress(stage: str, done: int, total: int) -> None:
    """The default: a library stays silent."""


@dataclass(frozen=True)
class Backend:
    model: LanguageModel
    engine: str = "fast"
    cache: Cache = field(default_factory=Cache)
    progress: Progress = no_progress
    processes: Processes = field(default_factory=Processes)

    @cached_property
    def transformer(self) -> Transformer:
        plain = self.model.transformer
        return matmul.with_fast_products(plain) if self.engine == "fast" else plain

    def encode(self, question: Question, whose: str = "A prompt", room: int = 0) -> Prompt:
        prompt = encode(self.model.tokenizer, question)
        check_tokens(self.transformer.config, prompt.token_ids, whose, room)
        return prompt

    def forward(self, batches: Sequence[Sequence[Ids]]) -> Iterator[dict[Ids, LastToken]]:
        """Each distinct sequence's last token, a few at a time. A batch is one row's contexts."""
        if self.engine == "fast":
            yield from fast.forward(self.transformer, {ids for batch in batches for ids in batch})
            return
        done: set[Ids] = set()
        for batch in batches:
            if new := [ids for ids in dict.fromkeys(batch) if ids not in done]:
                yield dict(zip(new, decode.forward(self.transformer, new), strict=True))
                done.update(new)

    def key(self, *content: object) -> bytes:
        """Names a value by everything that it depends on."""
        return hashlib.sha256(json.dumps([self._identity, *content]).encode()).digest()

    def fetch(
        self,
        jobs: Mapping[bytes, Job],
        compute: Callable[[dict[bytes, Job]], Iterator[Values]],
        on_progress: Callable[[float], None],
        not_cached: Collection[bytes] = (),
    ) -> Values:
        """Each job's value: from the cache, or else computed and stored as soon as it is ready."""
        keys = list(jobs)
        if len(set(self.processes.gather(hashlib.sha256(b"".join(keys)).digest))) > 1:
            raise InputError(
                "The processes do not ask the same questions of the same model. Give every "
                "machine the same weights, task, table, options and library versions."
            )
        values = self.processes.by_leader(self.cache.get, keys)
        own = self.processes.share([key for key in keys if key not in values])
        results = compute({key: jobs[key] for key in own})

        def next_result() -> Values | None:
            with enough_memory(self.transformer.device):
                return next(results, None)

        on_progress(len(values) / len(jobs))
        while parts := [part for part in self.processes.gather(next_result) if part is not None]:
            new = {key: value for part in parts for key, value in part.items()}
            self.processes.by_leader(self.cache.put, {k: new[k] for k in new.keys() - not_cached})
            values |= {key: value for key, value in new.items() if key in jobs}
            on_progress(len(values) / len(jobs))
        return values

    @cached_property
    def _identity(self) -> str:
        """Weights, config and dtype. The engine too, so that each engine can check the other."""
        config = self.transformer.config
        defaults = {each.name: each.default for each in fields(config)}
        stated = {name: value for name, value in asdict(config).items() if value != defaults[name]}
        parts = [self.model.weights_sha256, stated, str(self.transformer.dtype), self.engine]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def shares_depend_on(prompt: Prompt) -> tuple[object, ...]:
    """For a key. A default choice is left out, so that adding a choice changes no key."""
    heads = () if prompt.choices.heads == "mean" else (prompt.choices.heads,)
    return prompt.token_ids, prompt.sensitive, prompt.other, *heads
