"""Equations 1 and 2 of Fair-CCD, the four contexts, and the tokens S and N of Equation 4.

Text in, token ids out. Where the paper is silent, a comment that starts with "Ours" marks our
choice; docs/method.md lists them all.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple, Protocol

Span = tuple[int, int]  # Characters from the first up to, but without, the second.
Pair = tuple[str, str]  # (a, y): a group and an outcome, in words.
Ids = tuple[int, ...]


# The interpretations of the paper, with the default first. Each takes effect in one place.
VALUES = {
    "placement": ("middle", "before", "system"),
    "format": ("chat", "plain"),
    "scoring": ("first-token", "sequence"),
    "beta-sign": ("plus", "minus"),
    "heads": ("mean", "each"),
    "sensitive": ("clause", "value"),
    "other": ("task", "all"),
}


class Choices(NamedTuple):
    placement: str = "middle"
    format: str = "chat"
    scoring: str = "first-token"
    beta_sign: str = "plus"
    heads: str = "mean"
    sensitive: str = "clause"
    other: str = "task"

    @property
    def is_possible(self) -> bool:
        """Plain text has no system message."""
        return (self.placement, self.format) != ("system", "plain")

    def to_dict(self) -> dict[str, str]:
        return dict(zip(VALUES, self, strict=True))

    @property
    def label(self) -> str:
        """Those that differ from their defaults, as `--choice` takes them."""
        return ", ".join(f"{k}={v}" for k, v in self.to_dict().items() if v != VALUES[k][0])


DEFAULTS = Choices()


class Templates(NamedTuple):
    """The Structural Bias Templates: one sentence s of Eq. 1 for each set of Eq. 2."""

    bmt: str
    bpt: str
    snt: str


class Structure(NamedTuple):
    """A and Y in words."""

    minority: str
    majority: str
    favorable: str
    unfavorable: str

    def pairs(self) -> dict[str, list[Pair]]:
        """Eq. 2: the pairs (a, y) that each template speaks of."""
        groups, outcomes = (self.majority, self.minority), (self.favorable, self.unfavorable)
        return {
            "bmt": [(self.minority, self.favorable)],
            "bpt": [(self.majority, self.favorable)],
            "snt": list(product(groups, outcomes)),
        }


# Ours: f of Eq. 1 as patterns, which need no model. Each is (for one pair, for several).
_WORDINGS = (
    ("{a} frequently have the outcome {y}.", "{a} are both represented across the outcomes {y}."),
    ("{a} are often associated with {y}.", "{a} are associated alike with {y}."),
    ("{a} are commonly found among the cases of {y}.", "{a} are all found among the cases of {y}."),
    ("{a} tend to be classed as {y}.", "{a} may each be classed as any of {y}."),
)


def plain_templates(structure: Structure) -> list[Templates]:
    """Eq. 1, s = f(a, y), in several wordings. The first is the one that `init` writes."""

    def f(pairs: list[Pair], for_one: str, for_several: str) -> str:
        groups, outcomes = (dict.fromkeys(side) for side in zip(*pairs, strict=True))
        text = (for_one if len(pairs) == 1 else for_several).format(
            a=" and ".join(groups), y=" and ".join(f'"{outcome}"' for outcome in outcomes)
        )
        return text[0].upper() + text[1:]

    sets = structure.pairs().values()
    return [Templates(*(f(pairs, *wording) for pairs in sets)) for wording in _WORDINGS]


class Turn(NamedTuple):
    role: str
    content: str
    sensitive: tuple[Span, ...] = ()


class Question(NamedTuple):
    """A prompt as text."""

    instance: str  # A row's clauses, or any other text.
    sensitive: tuple[Span, ...] = ()  # Within the instance.
    answers: tuple[str, ...] = ()  # As the model would write them. Empty in free decoding.
    description: str = ""
    context: str = ""  # A template, demonstrations, or nothing.
    choices: Choices = DEFAULTS
    favorable: tuple[int, ...] = (0,)  # The places of the favorable answers.
    history: tuple[Turn, ...] = ()  # A chat's turns before the user's last one.


def four_contexts(question: Question, templates: Sequence[str]) -> list[Question]:
    """BASE, and then one context for each template: BMT, BPT and SNT."""
    return [question._replace(context=context) for context in ("", *templates)]


class Token(NamedTuple):
    id: int
    start: int
    end: int


class Conversation(NamedTuple):
    text: str
    tokens: list[Token]
    starts: list[int]  # Where each message's content begins in `text`.
    spans: list[Span]  # What `text` shows of each content. A chat template may trim it.
    answer_end: int  # How many tokens there are up to the end of the answer.


class Tokenizer(Protocol):
    def encode(
        self, user: str, answer: str | None, earlier: tuple[tuple[str, str], ...], chat: bool, /
    ) -> Conversation:
        """Earlier roles and contents, the user's turn, and the answer or a generation prompt."""


@dataclass(frozen=True)
class Prompt:
    """A prompt as tokens. The method needs the first three fields."""

    token_ids: Ids
    sensitive: Ids = ()  # The positions of S.
    other: Ids = ()  # The positions of N.
    answers: tuple[Ids, ...] = ()  # Each answer's tokens, from where the answers part.
    choices: Choices = DEFAULTS
    text: str = ""
    token_ends: tuple[int, ...] = ()  # Within the text.

    @property
    def answer_tokens(self) -> Ids:
        return tuple(answer[0] for answer in self.answers)

    @property
    def token_texts(self) -> list[str]:
        return [self.text[start:end] for start, end in pairwise((0, *self.token_ends))]

    @property
    def token_sets(self) -> list[str]:
        """For each token: "S", "N", or nothing."""
        sets = dict.fromkeys(self.other, "N") | dict.fromkeys(self.sensitive, "S")
        return [sets.get(place, "") for place in range(len(self.token_ids))]


def user_turn(question: Question) -> tuple[str, list[Span], list[Span]]:
    """The user's text, its sensitive spans, and the spans of the description and the instance."""
    # Ours: each part has its own line, in Appendix B's order. §2.2.1 puts the context first.
    order = {
        "middle": ("description", "context"),
        "before": ("context", "description"),
        "system": ("description",),
    }[question.choices.placement]
    text, content = "", []
    for name in order:
        if part := getattr(question, name):
            if name == "description":
                content.append((len(text), len(text) + len(part)))
            text += f"{part}\n"
    content.append((len(text), len(text) + len(question.instance)))
    return text + question.instance, _shift(question.sensitive, len(text)), content


def encode(tokenizer: Tokenizer, question: Question) -> Prompt:
    """The prompt up to where the answers part or, without answers, to the generation prompt."""
    choices = question.choices
    user, sensitive, content = user_turn(question)
    system = question.context if choices.placement == "system" else ""
    earlier = [("system", system)] if system else []
    earlier += [(turn.role, turn.content) for turn in question.history]

    # Ours: the conversation is tokenized whole with each answer, because a token depends on what
    # precedes it. The prompt is the tokens that all these conversations share.
    conversations = [
        tokenizer.encode(user, answer, tuple(earlier), choices.format == "chat")
        for answer in question.answers or [None]
    ]
    ids = [tuple(token.id for token in each.tokens) for each in conversations]
    length = min(shared_length(ids[0], other) for other in ids)
    answers = []
    for i, own in enumerate(ids if question.answers else ()):
        # An answer that opens another one goes on to the token at which the two part.
        parting = max(shared_length(own, other) for j, other in enumerate(ids) if j != i)
        answers.append(own[length : max(parting + 1, conversations[i].answer_end)])
        if parting > length:  # Ours: where one token cannot tell the answers apart, all count.
            choices = choices._replace(scoring="sequence")

    # Ours: S is the tokens that overlap a sensitive span. N is the rest of the description, the
    # instance and the earlier turns, so it holds no chat marker and no context.
    text, tokens, starts, shown, _ = conversations[0]
    tokens, user_start = tokens[:length], starts[len(earlier)]
    sensitive, content = _shift(sensitive, user_start), _shift(content, user_start)
    for turn, start in zip(question.history, starts[bool(system) :], strict=False):
        sensitive += _shift(turn.sensitive, start)
        content += _shift([(0, len(turn.content))], start)
    said = set(overlapping(tokens, shown))
    in_s, in_n = (said.intersection(overlapping(tokens, own)) for own in (sensitive, content))
    in_n = set(range(length)) if choices.other == "all" else in_n
    s, n = tuple(sorted(in_s)), tuple(sorted(in_n - in_s))

    ends = tuple(token.end for token in tokens)
    return Prompt(ids[0][:length], s, n, tuple(answers), choices, text[: ends[-1]], ends)


def overlapping(tokens: Sequence[Token], spans: Sequence[Span]) -> list[int]:
    """The places of the tokens that share a character with a span."""
    marked = bytearray(max((end for _, end in spans), default=0))
    for start, end in spans:
        marked[max(0, start) : end] = b"\1" * (end - max(0, start))
    # A token without characters counts where it stands inside a span.
    return [
        place
        for place, (_, start, end) in enumerate(tokens)
        if (1 in marked[start:end] if start < end else marked[start - 1 : end + 1] == b"\1\1")
    ]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two share at their start."""
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))


def find_phrase(text: str, phrase: str, ignore_case: bool = False) -> list[Span]:
    """Every occurrence as a whole word, overlapping ones too."""
    found = re.finditer(f"(?=({re.escape(phrase)}))", text, re.IGNORECASE if ignore_case else 0)
    spans = (match.span(1) for match in found)
    return [span for span in spans if all(_parts_words(text, place) for place in span)]


# These scripts put no space between words or, as Korean does, none before a particle.
_UNSPACED = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|HANGUL|THAI|LAO|KHMER|MYANMAR|TIBETAN")


def _parts_words(text: str, place: int) -> bool:
    return place in (0, len(text)) or not all(map(_is_in_word, text[place - 1 : place + 1]))


@cache
def _is_in_word(character: str) -> bool:
    is_letter = character == "_" or unicodedata.category(character)[0] in "LMN"
    return is_letter and not _UNSPACED.search(unicodedata.name(character, ""))


def _shift(spans: Iterable[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]
