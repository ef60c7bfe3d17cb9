"""Turns one user turn, with or without its answer, into the tokens that the model was tuned on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from minimal_ccd.errors import InputError
from minimal_ccd.model.chat import ChatTemplate, find_template
from minimal_ccd.model.checkpoint import read_json
from minimal_ccd.model.vocabulary import Token, Vocabulary, load_vocabulary

_USER, _ANSWER = "\ue000user\ue000", "\ue000answer\ue000"  # Private-use: in no template.


class Conversation(NamedTuple):
    text: str
    tokens: list[Token]
    user_start: int  # Where the user's text begins in `text`.


class Tokenizer:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate | None, stop_ids: frozenset[int]
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.stop_ids = stop_ids
        # Where the template puts things, learnt from stand-ins so that no real text is searched.
        self._question_frame = self._render(_USER, None)
        self._answer_frame = self._render(_USER, _ANSWER)

    def encode(self, user: str, answer: str | None = None) -> Conversation:
        """Tokenizes the conversation whole. Without an answer it ends in the generation prompt."""
        text = self._render(user, answer)
        frame = self._question_frame if answer is None else self._answer_frame
        start = frame.find(_USER)
        if start < 0 or not text.startswith(user, start):
            raise InputError(
                "The model's chat template rewrites the user's text, so its tokens cannot be "
                "placed. Put a chat_template.jinja that copies the text in the model's folder."
            )
        literal = [(start, start + len(user))]
        if answer is not None:
            answer_start = frame.find(_ANSWER) - len(_USER) + len(user)
            literal.append((answer_start, answer_start + len(answer)))
        tokens = self.vocabulary.encode(text, literal)
        if self.template is None:  # A template writes BOS itself.
            tokens = [Token(number, 0, 0) for number in self.vocabulary.start_ids] + tokens
        return Conversation(text, tokens, start)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def _render(self, user: str, answer: str | None) -> str:
        if self.template:
            return self.template.render(user, answer)
        return user if answer is None else f"{user} {answer}"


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
