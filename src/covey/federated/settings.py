"""A run's settings: the server function's parameters, typed by its signature."""

import enum
import inspect
import math
import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from covey.core.errors import UsageError
from covey.core.secrets.secret_finder import SecretFinder
from covey.core.storage import places
from covey.core.text.pairs import guess

_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def resolve(server: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting's value: the one given, read from text if need be, or else its default."""
    parameters = list(inspect.signature(server).parameters.values())[1:]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    settings = {name: p.default for name, p in named.items() if p.default is not p.empty}
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        if name in named:
            settings[name] = _convert(name, value, _type_of(named[name], server))
        elif any(p.kind is p.VAR_KEYWORD for p in parameters):
            settings[name] = _convert(name, value, Any)
        else:
            raise UsageError(f"unknown setting {spelling!r}; this app takes: {', '.join(named) or 'none'}")
    for name in named:
        if name not in settings:
            raise UsageError(f"the setting {name!r} has no default; give it with --set {name}=VALUE")
    return settings


def _type_of(parameter: inspect.Parameter, server: Callable[..., Any]) -> Any:
    kind = parameter.annotation
    if isinstance(kind, str):
        # One by one, since another annotation may name something imported for type checkers only.
        try:
            kind = eval(kind, inspect.unwrap(server).__globals__)
        except Exception:
            kind = parameter.empty
    if kind is not parameter.empty:
        return kind
    return Any if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)


def _convert(name: str, value: Any, kind: Any) -> Any:
    try:
        return _coerce(value, kind)
    except (ValueError, OverflowError):
        hint = ", with a point for decimals" if kind is float and "," in str(value) else ""
        shown = SecretFinder().settings({name: value})[name]
        raise UsageError(f"the setting {name!r} takes {_noun(kind)}{hint}, not {shown!r}") from None


def _coerce(value: Any, kind: Any) -> Any:
    origin, members = get_origin(kind) or kind, get_args(kind)
    text = value.strip() if isinstance(value, str) else None
    choices = _choices(kind)
    if origin is Annotated:
        return _coerce(value, members[0])
    if origin in (Union, types.UnionType):
        if type(None) in members and (value is None or (text is not None and text.lower() in ("none", "null", ""))):
            return None
        for member in sorted(members, key=lambda member: member is str):  # anything reads as text
            with suppress(ValueError):
                return _coerce(value, member)
    elif choices:
        for choice in choices:
            spelt = (choice.name, choice.value) if isinstance(choice, enum.Enum) else (choice,)
            if value == choice or (text and text.lower() in [str(word).lower() for word in spelt]):
                return choice
    elif origin in (list, tuple, Sequence):
        return _sequence(value, origin, members)
    elif origin in (dict, Mapping):
        mapping = value if text is None else guess(text)
        if isinstance(mapping, Mapping):
            return mapping
    elif origin in (bool, int, float, str, type(None)):
        return _scalar(value, text, origin)
    elif isinstance(origin, type) and issubclass(origin, PurePath):
        if isinstance(value, str | PurePath):
            return places.expanded(value)
    else:
        return value if text is None else guess(value)
    raise ValueError


def _scalar(value: Any, text: str | None, kind: type) -> Any:
    if kind is str and isinstance(value, str | PurePath):
        return str(value)
    if kind is bool and (text or str(value)).lower() in _BOOLEANS:
        return _BOOLEANS[(text or str(value)).lower()]
    if kind in (int, float) and (text or (isinstance(value, numbers.Real) and not isinstance(value, bool))):
        if kind is int:
            with suppress(ValueError):
                return int(text or str(value))
        number = float(value)
        if not math.isnan(number) and (kind is float or (number.is_integer() and "e" in str(value).lower())):
            return kind(number)
    raise ValueError


def _sequence(value: Any, origin: type, members: tuple[Any, ...]) -> Any:
    if isinstance(value, str):
        inner = value.strip().strip("[]()").strip()
        listed = guess(value)
        value = listed if isinstance(listed, list) else inner.split(",") if inner else []
        value = [item.strip() if isinstance(item, str) else item for item in value]
    if not isinstance(value, Sequence):
        raise ValueError
    fixed = origin is tuple and members and members[-1] is not ...
    kinds = members if fixed else [members[0] if members else Any] * len(value)
    items = [_coerce(item, kind) for item, kind in zip(value, kinds, strict=True)]
    return tuple(items) if origin is tuple else items


def _choices(kind: Any) -> Sequence[Any]:
    if get_origin(kind) is Literal:
        return get_args(kind)
    return list(kind) if isinstance(kind, enum.EnumMeta) else ()


def _noun(kind: Any) -> str:
    choices = _choices(kind)
    if choices:
        return "one of " + ", ".join(str(getattr(choice, "value", choice)) for choice in choices)
    if get_origin(kind) in (Union, types.UnionType):
        return " or ".join("none" if member is type(None) else _noun(member) for member in get_args(kind))
    return _NOUNS.get(kind) or f"a {kind.__name__ if isinstance(kind, type) else kind}"
