"""The kinds of field that messages are made of, each with its limits."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from covey.core.storage import files
from covey.core.text import units
from covey.protocol.states import MAX_LOG_CHARACTERS

_TEN_YEARS = 3650 * 86400


class Strict(BaseModel):
    """The base of models that users write, where a misspelt field must not pass for a default."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def shaped(pattern: str, rule: str) -> AfterValidator:
    """A validator for text that must match `pattern`. `rule` is its error message."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return AfterValidator(check)


def _printable(text: str) -> str:
    if not (text.strip() and text.isprintable() and len(text.encode()) <= 80):
        raise ValueError("a name is printable text of at most 80 bytes")
    return text


def _no_boolean(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("it takes an amount, not true or false")
    return given


def _plain_path(path: str) -> str:
    if not files.stays_inside(path):
        raise ValueError("a file's name is printable text that stays inside its folder")
    return path


Amount = BeforeValidator(_no_boolean)
Name = Annotated[str, AfterValidator(_printable)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Id = Annotated[str, Field(pattern="^[0-9a-z][0-9a-z-]{0,63}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Offset = Annotated[int, Field(ge=0, lt=2**50)]
Words = Annotated[str, Field(max_length=2000)]
Text = Annotated[str, Field(max_length=MAX_LOG_CHARACTERS)]
FileName = Annotated[str, AfterValidator(_plain_path)]
Seconds = Annotated[float, Field(ge=0, le=_TEN_YEARS), Amount, BeforeValidator(units.seconds)]
Bytes = Annotated[Offset, Amount, BeforeValidator(units.size)]
