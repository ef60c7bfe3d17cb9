"""Text to token ids with character offsets, from tokenizer.json or tokenizer.model.

A *marker* is a token such as `<|im_end|>` or `[INST]`. Inside the `literal` spans given to
`encode`, its spelling is ordinary text, so a table cell cannot end a turn.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from ..prompt import Span, Token, overlapping
from .checkpoint import check_file, damaged
from .errors import InputError, is_our_fault


class Vocabulary(Protocol):
    start_ids: list[int]  # What precedes a text that no chat template wraps: BOS, or nothing.

    def encode(self, text: str, literal: Sequence[Span] = ()) -> list[Token]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def marker_id(self, spelling: str) -> int | None: ...


def _outside(markers: list[Token], spans: Sequence[Span]) -> list[Token]:
    inside = set(overlapping(markers, spans))
    return [marker for place, marker in enumerate(markers) if place not in inside]


def load_vocabulary(folder: Path, settings: Mapping[str, Any]) -> Vocabulary:
    for name, kind in (("tokenizer.json", JsonVocabulary), ("tokenizer.model", PieceVocabulary)):
        if (folder / name).exists():
            content = check_file(folder / name).read_bytes()
            try:
                return kind(content, settings)
            except Exception as error:  # tokenizers raises plain Exceptions.
                if is_our_fault(error):
                    raise
                raise damaged(folder / name, f"is damaged ({error})") from error
    raise InputError(
        f"{folder} has neither tokenizer.json nor tokenizer.model. Add the model's own."
    )


def _stretches(markers: list[Token], length: int) -> Iterator[Token | Span]:
    """The markers, and the spans of plain text around them, in order."""
    cursor = 0
    for marker in markers:
        if cursor < marker.start:
            yield cursor, marker.start
        yield marker
        cursor = marker.end
    if cursor < length:
        yield cursor, length


class JsonVocabulary:
    def __init__(self, content: bytes, settings: Mapping[str, Any]) -> None:
        self._whole = tokenizers.Tokenizer.from_buffer(content)
        self._whole.no_truncation()
        self._whole.no_padding()
        probe = self._whole.encode("a")
        self.start_ids: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        # A post-processor may trim offsets, which would leave a lone space with an empty span.
        self._whole.post_processor = tokenizers.processors.Sequence([])
        for _, token in sorted(_added_tokens(settings).items()):
            if self._whole.token_to_id(token) is None:
                self._whole.add_special_tokens([token])
        self._markers = {
            number
            for number, token in self._whole.get_added_tokens_decoder().items()
            if token.special
            or token.content.startswith(("<", "["))  # Qwen's <think> is not special.
        }

    def encode(self, text: str, literal: Sequence[Span] = ()) -> list[Token]:
        tokens = self._encode(self._whole, text, 0)
        markers = [token for token in tokens if token.id in self._markers]
        trusted = _outside(markers, literal)
        if len(trusted) == len(markers):
            return tokens
        tokens = []
        for part in _stretches(trusted, len(text)):
            if isinstance(part, Token):
                tokens.append(part)
            else:
                plain = self._plain[0] if part[0] == 0 else self._plain[1]
                tokens += self._encode(plain, text[part[0] : part[1]], part[0])
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._whole.decode(list(ids), skip_special_tokens=True))

    def marker_id(self, spelling: str) -> int | None:
        number: int | None = self._whole.token_to_id(spelling)
        return number

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
        """Tokenizers without markers: for the start of a text, and for what follows a marker."""
        opening = json.dumps(json.loads(self._whole.to_str()) | {"added_tokens": []})
        later = opening.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
        return tokenizers.Tokenizer.from_str(opening), tokenizers.Tokenizer.from_str(later)

    @staticmethod
    def _encode(tokenizer: tokenizers.Tokenizer, text: str, shift: int) -> list[Token]:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        return [Token(number, start + shift, end + shift) for number, (start, end) in pairs]


class PieceVocabulary:
    """SentencePiece, which spells markers out as text: so we cut them out before it sees them."""

    # Protocol buffers merge what is appended. These bytes set normalizer_spec's add_dummy_prefix
    # and remove_extra_whitespaces to false, which leaves the spaces to us.
    _KEEP_SPACES = b"\x1a\x04\x18\x00\x20\x00"

    def __init__(self, content: bytes, settings: Mapping[str, Any]) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model = SentencePieceProcessor(model_proto=content + self._KEEP_SPACES)
        self._markers = {
            model.id_to_piece(number): number
            for number in range(model.vocab_size())
            if model.is_control(number) or model.is_unknown(number)
        } | {token: number for number, token in _added_tokens(settings).items()}
        self._marker_ids = set(self._markers.values())
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._space_first = settings.get("add_prefix_space") is not False
        self._space_after_marker = self._space_first and bool(settings.get("legacy"))
        has_bos = settings.get("add_bos_token", True) and model.bos_id() >= 0
        self.start_ids: list[int] = [model.bos_id()] if has_bos else []

    def encode(self, text: str, literal: Sequence[Span] = ()) -> list[Token]:
        found = [Token(self._markers[m[0]], *m.span()) for m in self._pattern.finditer(text)]
        tokens = []
        for part in _stretches(_outside(found, literal), len(text)):
            if isinstance(part, Token):
                tokens.append(part)
            else:
                start, end = part
                wants_space = self._space_after_marker if start else self._space_first
                space = " " if wants_space and text[start] != " " else ""
                pieces = self._pieces(space + text[start:end], start - len(space))
                tokens += [piece._replace(start=max(piece.start, start)) for piece in pieces]
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        known = [i for i in ids if i < self._model.vocab_size() and i not in self._marker_ids]
        return str(self._model.decode(known))

    def marker_id(self, spelling: str) -> int | None:
        return self._markers.get(spelling)

    def _pieces(self, text: str, shift: int) -> list[Token]:
        encoding = self._model.encode(text, return_type="offset_mapping")
        tokens = []
        for number, (start, end) in zip(encoding["ids"], encoding["offsets"], strict=True):
            if number in self._marker_ids and end - start > 1:
                # A user-defined symbol is matched even in plain text. Its two parts are not.
                tokens += self._pieces(text[start], shift + start)
                tokens += self._pieces(text[start + 1 : end], shift + start + 1)
            else:
                # All but the last byte of a character come with an empty span.
                tokens.append(Token(number, shift + start, shift + max(end, start + 1)))
        return tokens


def _added_tokens(settings: Mapping[str, Any]) -> dict[int, str]:
    added = settings.get("added_tokens_decoder") or {}
    return {int(number): token["content"] for number, token in added.items()}
