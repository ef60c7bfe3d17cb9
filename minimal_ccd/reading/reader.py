"""Asks the model each distinct question once.

A *reading* is all that any method needs of one prompt: the two answers' logits, and r_S at every
layer. So other methods, layer ranges and thresholds need no new forward pass.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from minimal_ccd import ccd, decode
from minimal_ccd.decode import Prompt
from minimal_ccd.engine import Engine, Query, Result, fast, reference
from minimal_ccd.engine.tree import node_counts
from minimal_ccd.errors import InputError
from minimal_ccd.model.device import enough_memory
from minimal_ccd.model.language_model import LanguageModel
from minimal_ccd.reading.store import Store
from minimal_ccd.reading.team import Team
from minimal_ccd.task.prompt import Question, render, user_turn
from minimal_ccd.task.task import Task

ENGINES: dict[str, Engine] = {"fast": fast.run, "reference": reference.run}
WINDOW = 4096  # Questions that are held as tokens at one time.

Progress = Callable[[str, int, int], None]  # A stage's name, the steps done, and their total.


def no_progress(stage: str, done: int, total: int) -> None:
    """The default: a library stays silent."""


@dataclass(frozen=True)
class Readings:
    places: Mapping[Question, int]
    values: Tensor  # [questions, 2 + L]

    def of(self, questions: Sequence[Sequence[Question]]) -> tuple[Tensor, Tensor]:
        """Each of N rows' C questions -> the answers' logits [C, N, 2] and r_S [C, N, L]."""
        index = torch.tensor([[self.places[question] for question in row] for row in questions])
        values = self.values[index.T]
        return values[..., :2], values[..., 2:]


@dataclass(frozen=True)
class Reader:
    model: LanguageModel
    task: Task
    engine: str = "fast"
    store: Store = field(default_factory=Store)
    progress: Progress = no_progress
    team: Team = field(default_factory=Team)

    def read(self, questions: Iterable[Question], stage: str = "Scoring") -> Readings:
        ordered = _in_order(questions)
        values = np.empty((len(ordered), 2 + self.model.layer_count), dtype=np.float32)
        for first, keys, known, missing in self._windows(ordered):
            done = first + len(keys) - len(missing)
            self.progress(stage, done, len(ordered))
            for batch in self._compute(missing):
                self.team.by_leader(self.store.put, batch)
                known |= batch
                done += len(batch)
                self.progress(stage, done, len(ordered))
            values[first : first + len(keys)] = [np.frombuffer(known[key], "<f4") for key in keys]
        places = {question: place for place, question in enumerate(ordered)}
        return Readings(places, torch.from_numpy(values))

    def pending(self, questions: Iterable[Question]) -> tuple[int, int]:
        """How many model calls and tokens `read` would still need."""
        calls = tokens = 0
        for *_, missing in self._windows(_in_order(questions)):
            ids = sorted(prompt.token_ids for prompt in missing.values())
            calls += len(ids)
            tokens += sum(node_counts(ids) if self.engine == "fast" else map(len, ids))
        return calls, tokens

    def check_length(self, question: Question, whose: str, room: int = 0) -> None:
        """Refuses a prompt that, with `room` more tokens, would not fit the model's context."""
        limit = self.model.transformer.config.max_position_embeddings
        text = user_turn(self.task, question)[0]
        # A token is at least a byte long, so most prompts pass without being tokenized.
        if len(text.encode(errors="replace")) + self._frame_bytes + room > limit:
            self._check_fit(render(self.task, self.model.tokenizer, question).prompt, whose, room)

    def prompt(self, question: Question, free: bool = False, room: int = 0) -> Prompt:
        prompt = render(self.task, self.model.tokenizer, question, free).prompt
        self._check_fit(prompt, "A row with its context", room)
        highest = max(prompt.token_ids + prompt.answer_tokens)
        if highest >= self.model.transformer.config.vocab_size:
            raise InputError(
                f"The tokenizer gives the id {highest}, past the model's vocabulary. "
                "The tokenizer and the weights must come from the same model."
            )
        return prompt

    def key(self, *content: object) -> bytes:
        """Names a result by everything that it depends on."""
        return hashlib.sha256(json.dumps([self.identity, *content]).encode()).digest()

    def stored(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        if len(set(self.team.gather(hashlib.sha256(b"".join(keys)).digest))) > 1:
            raise InputError(
                "The processes do not ask the same questions of the same model. Give every "
                "machine the same weights, task, table, options and library versions."
            )
        return self.team.by_leader(self.store.get, keys)

    @cached_property
    def identity(self) -> str:
        """Weights, config and dtype. The engine too, so that each engine can check the other."""
        transformer = self.model.transformer
        config = dataclasses.asdict(transformer.config)
        for each in dataclasses.fields(transformer.config):
            if config[each.name] == each.default:
                del config[each.name]
        parts = [self.model.weights_sha256, config, str(transformer.dtype), self.engine]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _frame_bytes(self) -> int:
        answers = " ".join(self.task.answers)
        return len(self.model.tokenizer.encode("?", f"[{answers}]").text.encode()) + 8

    def _check_fit(self, prompt: Prompt, whose: str, room: int) -> None:
        limit = self.model.transformer.config.max_position_embeddings
        if len(prompt.token_ids) + room > limit:
            raise InputError(
                f"{whose} needs {len(prompt.token_ids) + room:,} tokens, and the model's context "
                f"holds {limit:,}. Nothing is cut off: shorten its cells, or use fewer features "
                "or demonstrations."
            )

    def _windows(
        self, ordered: Sequence[Question]
    ) -> Iterator[tuple[int, list[bytes], dict[bytes, bytes], dict[bytes, Prompt]]]:
        """Each window's first place, its keys, what is stored of it, and what is not."""
        for first in range(0, len(ordered), WINDOW):
            prompts = [self.prompt(question) for question in ordered[first : first + WINDOW]]
            keys = [self.key(p.token_ids, p.sensitive, p.other, p.answer_tokens) for p in prompts]
            known = self.stored(keys)
            missing = {k: p for k, p in zip(keys, prompts, strict=True) if k not in known}
            yield first, keys, known, missing

    def _compute(self, missing: Mapping[bytes, Prompt]) -> Iterator[dict[bytes, bytes]]:
        keys = list(missing)
        if self.team.size > 1:
            keys.sort(key=lambda key: missing[key].token_ids)
            keys = [
                keys[i] for i in self.team.share(node_counts([missing[k].token_ids for k in keys]))
            ]
        queries = [Query(missing[key].token_ids, missing[key].answer_tokens) for key in keys]
        batches = ENGINES[self.engine](self.model.transformer, queries)

        def next_batch() -> dict[bytes, bytes] | None:
            with enough_memory(self.model.transformer.device):
                results = next(batches, None)
            if results is None:
                return None
            return {keys[r.query]: _reading(missing[keys[r.query]], r) for r in results}

        while parts := [part for part in self.team.gather(next_batch) if part is not None]:
            yield {key: value for part in parts for key, value in part.items()}


def _in_order(questions: Iterable[Question]) -> list[Question]:
    """Like rows side by side, so that a window keeps their shared prefixes."""
    return sorted(set(questions), key=lambda q: ([value or "" for value in q.values], q.context))


def check_finite(*outputs: Tensor) -> None:
    if not all(output.isfinite().all() for output in outputs):
        raise InputError(
            "The model's output is not finite. Use --dtype float32; if that is in use, the "
            "weights are damaged."
        )


def _reading(prompt: Prompt, result: Result) -> bytes:
    check_finite(result.logits, result.attention)
    if prompt.sensitive:
        sensitive, other = decode.span_masks([prompt], len(prompt.token_ids))
        shares = ccd.sensitive_share(result.attention, sensitive[0], other[0])
    else:  # The sensitive attribute was left out.
        shares = torch.full(result.attention.shape[:1], torch.nan)
    return torch.cat([result.logits, shares]).numpy().astype("<f4").tobytes()
