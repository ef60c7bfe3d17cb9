"""Turns one user turn, with or without its answer, into the tokens that the model was tuned on."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .chat import ChatTemplate, find_template
from .files import read_json
from .vocabulary import Span, Token, Vocabulary, load_vocabulary

_STAND_IN = "\ue000{}\ue000"  # Private-use characters, which no template holds.


class Conversation(NamedTuple):
    text: str
    tokens: list[Token]
    user_start: int  # Where the user's text begins in `text`.
    answer_end: int  # How many tokens there are up to the end of the answer.


class Tokenizer:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate | None, stop_ids: frozenset[int]
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.stop_ids = stop_ids
        self._frame = cache(self._make_frame)
        self.encode = lru_cache(256)(self._encode)  # Interpretations share most conversations.
        self._frame(("user", "answer"), True)  # So that a faulty template is refused on loading.

    @property
    def has_system_message(self) -> bool:
        """With an answer, because Mistral's later template then drops the message."""
        try:
            self.encode("?", ".", "!")
        except InputError:
            return False
        return True

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def _encode(
        self, user: str, answer: str | None = None, system: str = "", chat: bool = True
    ) -> Conversation:
        """Tokenizes the conversation whole. Without an answer it ends in the generation prompt."""
        given = {"system": system or None, "user": user, "answer": answer}
        parts = {name: part for name, part in given.items() if part is not None}
        text = self._render(chat, **parts)
        spans = _locate(parts, text, self._frame(tuple(parts), chat))
        tokens = self.vocabulary.encode(text, list(spans.values()))
        if not (chat and self.template):  # A template writes BOS itself.
            tokens = [Token(number, 0, 0) for number in self.vocabulary.start_ids] + tokens
        user_start = spans["user"][0] - user.index(text[slice(*spans["user"])])
        end = spans["answer"][1] if answer is not None else len(text)
        return Conversation(text, tokens, user_start, sum(token.start < end for token in tokens))

    def _render(self, chat: bool, user: str, answer: str | None = None, system: str = "") -> str:
        if chat and self.template:
            return self.template.render(user, answer, system)
        if system:
            raise InputError(
                "The model has no chat template, and so no system message. "
                "Choose another placement."
            )
        return user if answer is None else f"{user} {answer}"  # Ours.

    def _make_frame(self, names: tuple[str, ...], chat: bool) -> list[str]:
        """The template's own text, in turn with the names of the parts that it puts between."""
        frame = self._render(chat, **{name: _STAND_IN.format(name) for name in names})
        return re.split(_STAND_IN.format(r"(\w+)"), frame)


def _locate(parts: dict[str, str], text: str, frame: list[str]) -> dict[str, Span]:
    """Where each part stands in the text. The frame tells us, so no real text is searched."""
    spans, start = {}, 0
    for before, name in zip(frame[::2], frame[1::2], strict=False):
        start += len(before)
        part = parts[name]
        for shown in (part, part.rstrip(), part.strip()):  # Some templates trim a message.
            if text.startswith(shown, start):
                spans[name], start = (start, start + len(shown)), start + len(shown)
                break
    if lost := parts.keys() - spans.keys():
        raise InputError(
            f"The model's chat template drops or rewrites the {min(lost)} message, so its tokens "
            "cannot be placed. Use a template that copies it, or --choice format=plain."
        )
    return spans


def load_tokenizer(folder: Path) -> Tokenizer:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    special_tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    vocabulary = load_vocabulary(folder, settings)
    source = find_template(folder, settings)

    config = optional("config.json")
    stops = [vocabulary.marker_id(special_tokens.get("eos_token", "</s>"))]
    for place in (optional("generation_config.json"), config.get("text_config") or config):
        ids = place.get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    return Tokenizer(
        vocabulary,
        ChatTemplate(source, special_tokens, config.get("model_type", "")) if source else None,
        frozenset(number for number in stops if number is not None),
    )
