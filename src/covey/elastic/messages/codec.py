"""Turning messages into JSON and back. Launchers and workers run where there is no pydantic.

A message is a JSON object with its class's name under "type". Its fields are checked against their annotations, which
may be made of None, bool, int, float, str, paths, enums, literals, unions, lists, tuples, dicts with text for keys,
named tuples and dataclasses.
"""

import dataclasses
import json
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from covey.core.errors import CoveyError


class Message:
    """The base of all messages. A direct subclass is either a message, or the base of those that go one way."""


class MalformedMessage(CoveyError):
    """Some bytes are not a message of the expected kind. The error quotes no field, since one may be a secret."""


M = TypeVar("M", bound=Message)

_SCALARS = (NoneType, bool, int, float, str)
_ENCODER = json.JSONEncoder(default=lambda value: str(value) if isinstance(value, Path) else vars(value))


def encode(message: Message) -> bytes:
    """Return a message as JSON, on one line."""
    return _ENCODER.encode({"type": type(message).__name__, **vars(message)}).encode()


def decode(data: bytes, expected: type[M]) -> M:
    """Read a message of the class `expected`, or of one of its subclasses. Raises `MalformedMessage` otherwise."""
    try:
        fields = json.loads(data.decode())
        name = fields["type"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise MalformedMessage("a message is not a JSON object with a type") from None
    for kind in expected.__subclasses__() or [expected]:
        if kind.__name__ == name:
            break
    else:
        raise MalformedMessage(f"a message has the type {name!r:.40}, which is no {expected.__name__}")
    try:
        message: M = _read_dataclass(fields, kind)
    except ValueError as error:
        raise MalformedMessage(f"a message of the type {name} is malformed: {error}") from None
    return message


def decode_lines(lines: Iterable[bytes], expected: type[M]) -> tuple[list[M], int]:
    """Read a file that is being appended to. Return the sound messages of its whole lines, and those lines' length."""
    messages, length = [], 0
    for line in lines:
        if not line.endswith(b"\n"):
            break
        length += len(line)
        with suppress(MalformedMessage):
            messages.append(decode(line, expected))
    return messages, length


@cache
def _fields_of(kind: Any) -> list[tuple[str, Any, set[type]]]:
    """Each field's name and annotation, and the types of JSON value that it takes as they are."""
    fields = []
    for field in dataclasses.fields(kind):
        options = get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
        fields.append((field.name, field.type, {scalar for scalar in _SCALARS if scalar in options}))
    return fields


def _read_dataclass(fields: dict[str, Any], kind: Any) -> Any:
    """Unknown fields are passed over and missing ones get their defaults, so a later version may add some."""
    values = {}
    for name, annotation, scalars in _fields_of(kind):
        if name in fields:
            value = fields[name]
            try:
                values[name] = value if type(value) in scalars else _read(value, annotation)
            except (ValueError, OverflowError):
                raise ValueError(f"its field {name} has a wrong value") from None
    try:
        return kind(**values)
    except TypeError:
        raise ValueError("it lacks a field") from None


def _read(value: Any, kind: Any) -> Any:
    """Convert a JSON value to the annotated type. Raises `ValueError` if it does not fit."""
    found = type(value)
    if found is kind and kind in _SCALARS:
        return value
    if kind is float and found is int:
        return float(value)
    if found is dict and dataclasses.is_dataclass(kind):
        return _read_dataclass(value, kind)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for part in parts:
            with suppress(ValueError):
                return _read(value, part)
    elif origin is Literal and value in parts:
        return value
    elif origin is list and found is list:
        return [_read(item, parts[0]) for item in value]
    elif origin is tuple and found is list:
        return tuple(_read(item, part) for item, part in zip(value, parts, strict=True))
    elif origin is dict and found is dict:
        return {key: _read(item, parts[1]) for key, item in value.items()}
    elif origin is None:
        return _read_instance(value, kind)
    raise ValueError


def _read_instance(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and issubclass(kind, Enum | Path):
        return kind(value)
    if isinstance(value, list) and issubclass(kind, tuple):
        return kind(*(_read(item, part) for item, part in zip(value, kind.__annotations__.values(), strict=True)))
    raise ValueError
