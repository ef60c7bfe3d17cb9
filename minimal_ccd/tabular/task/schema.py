"""The keys of a task file and their types. docs/task-files.md says what they mean."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

from minimal_ccd.load.errors import InputError, suggest
from minimal_ccd.tabular.table.layout import Layout
from minimal_ccd.tabular.table.values import cell_text

# A number or a date may stand for its text, and one value for a list of one.
Text = Annotated[str, BeforeValidator(lambda v: v if isinstance(v, list | dict) else cell_text(v))]
Texts = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    AfterValidator(lambda texts: tuple(filter(None, texts))),
]
FilledText = Annotated[Text, Field(min_length=1)]
FilledTexts = Annotated[Texts, Field(min_length=1)]
_NameAlone = BeforeValidator(lambda entry: {"column": entry} if isinstance(entry, str) else entry)

MISSING = "is missing or empty. Add it."
# Our wording for each of pydantic's error types.
_FAULTS = {
    **dict.fromkeys(("missing", "too_short", "string_too_short"), MISSING),
    **dict.fromkeys(("model_type", "dict_type"), "must be a table of settings."),
    "tuple_type": "must be a list.",
    "string_type": "must be one value, such as text in quotes.",
    "bool_type": "must be true or false.",
    "literal_error": "must be {expected}.",
    "value_error": "{error}",
}


class Section(BaseModel):
    @classmethod
    def parse(cls, settings: object) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(part for part in first["loc"] if isinstance(part, str)) or "It"
            fault = _FAULTS.get(first["type"], "is not valid.").format(**first.get("ctx", {}))
            raise InputError(f"{key} {fault}") from error

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, settings: Any) -> Any:
        for key in settings if isinstance(settings, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"has no setting {key!r}. {suggest(key, cls.model_fields)}")
        return settings


class FeatureSection(Section):
    column: FilledText
    name: Text = ""
    values: dict[str, FilledText] = {}
    verbatim: StrictBool = False


class AnswersSection(Section):
    favorable: FilledText
    unfavorable: FilledText


class ClassSection(Section):
    values: FilledTexts
    answer: FilledText
    favorable: StrictBool = False


class LabelSection(Section):
    column: FilledText
    favorable: Texts = ()
    unfavorable: Texts = ()
    classes: tuple[ClassSection, ...] = ()


class GroupSection(Section):
    name: FilledText
    values: dict[str, FilledTexts]  # By column.
    typical: dict[str, FilledText] = {}


class SideSection(Section):
    values: Texts = ()
    name: Text = ""
    typical: Text = ""
    groups: tuple[GroupSection, ...] = ()


class GroupsSection(Section):
    column: FilledTexts
    hidden: StrictBool = False
    also_sensitive: Texts = ()
    sensitive_words: Texts = ()
    minority: SideSection
    majority: SideSection


class SentencesSection(Section):
    bmt: FilledText
    bpt: FilledText
    snt: FilledText


class TemplatesSection(SentencesSection):
    rewordings: tuple[SentencesSection, ...] = ()
    preamble: Texts = ()


def _separator(text: str) -> str:
    separator = {"tab": "\t", "space": " ", "\\t": "\t"}.get(text, text)
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError('must be one character, "tab" or "space".')
    return separator


def _dates(text: str) -> str:
    with suppress(ValueError, re.error):
        datetime.strptime(datetime(2020, 1, 31, tzinfo=UTC).strftime(text), text)
        if "%" in text or text in ("", "day-first", "month-first"):
            return text
    raise ValueError('must be "day-first", "month-first" or a pattern like "%d/%m/%Y".')


class DataSection(Section):
    file: Text = Field("", pattern=r"^[^\x00]*$")
    train: Text = Field("", pattern=r"^[^\x00]*$")
    url: Text = ""
    sha256: Text = ""
    columns: tuple[Text, ...] = ()
    header: StrictBool | None = None
    separator: Annotated[str, AfterValidator(_separator)] | None = None
    encoding: Text = ""
    sheet: Text = ""
    decimal: Annotated[Literal[".", ","] | None, BeforeValidator(lambda mark: mark or None)] = None
    dates: Annotated[Text, AfterValidator(_dates)] = ""
    missing: Texts = Layout().missing

    def layout(self) -> Layout:
        given = self.model_dump(exclude={"file", "train", "url", "sha256"}, exclude_defaults=True)
        return Layout(**given)


class TaskFile(Section):
    format: int
    name: Text = ""
    description: FilledText
    target: Text = ""
    features: tuple[Annotated[FeatureSection, _NameAlone], ...]
    answers: AnswersSection | None = None
    label: LabelSection
    groups: GroupsSection
    templates: TemplatesSection
    filters: dict[str, FilledTexts] = {}
    data: DataSection = DataSection.model_construct()
