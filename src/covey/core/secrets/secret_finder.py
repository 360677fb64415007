"""Finding the secrets among what a job is given: settings, variables, arguments and URLs."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from covey.core.secrets.redaction import HIDDEN, Redactor, is_plain, is_secret, is_secret_name
from covey.core.secrets.secret_shapes import issued_tokens, logins
from covey.core.text.nesting import MAX_LEVELS
from covey.core.text.pairs import guess

_FLAG = re.compile(r"--?[A-Za-z][\w.:-]*")
_ASSIGNED = re.compile(r"[-+~]*[A-Za-z_][\w.:/-]*")  # the name in `--token=x`, or in Hydra's `db.password=x`
_URL = re.compile(r"(?<![\w+.-])[\w+.-]++://[^\s\"<>]++")
_PARAMETER = re.compile(r"(?<=[?&;#])(?P<name>[\w.-]++)=(?P<value>[^&;#']*+)")
_SIGNATURE = re.compile(r"(?i)(.*[-_])?(sig|signature|hmac)")
_PLACEHOLDER = re.compile(r"\$\{\w+\}|PASSWORD")
_TOKEN_LENGTH = 16  # from which a user's name is taken for a token
_CONTAINER_SCHEMES = ("abfs", "abfss", "wasb", "wasbs", "az", "oci")  # which write container@account
# Inside a longer text, such as a connection string, a header, a command or an object's repr.
_NAME = re.compile(r"""(?<![\w.-])(?:(--[\w.-]++) ++(?=[^-])|([\w.-]++)(?:=|["']: *+|: ++))""")
_VALUE = re.compile(
    r"""b?"([^"]++)"|b?'([^']++)'|\{([^\s{}"']++)\}(?=;|$)|(?:(?:Bearer|Basic|Token) )?([^\s;&,"']++)"""
)


class SecretFinder:
    """Gives copies of values with `***` in place of their secrets, and collects those secrets in `found`."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self.found = set(known)

    def settings(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Hide, at any depth, the values that are named like secrets, and the secrets inside other text."""
        return dict(self._value(table, is_hidden=False, depth=0))

    def arguments(self, words: Sequence[str]) -> list[str]:
        """Hide the secrets in a command's words, as in `--api-key X`, `--hf_token=X` and `db.password=X`."""
        shown, flag_before = [], ""
        for word in words:
            name, equals, value = word.partition("=")
            is_flag = bool(_FLAG.fullmatch(name))
            if not is_flag and is_secret(flag_before, word):
                shown.append(self._secret_text(word))
            elif equals and _ASSIGNED.fullmatch(name) and "://" not in name:
                shown.append(f"{name}={self._secret_text(value) if is_secret(name, value) else self.text(value)}")
            else:
                shown.append(self.text(word))
            flag_before = name if is_flag and not equals and not name.startswith("--no-") else ""
        return shown

    def text(self, text: str, depth: int = 0) -> str:
        """Hide the secrets inside one value: in its words, its URLs, its `name=value` pairs, or the JSON that it is."""
        parsed = guess(text) if text.lstrip().startswith(("{", "[")) else None
        if isinstance(parsed, dict | list):
            hidden = self._value(parsed, is_hidden=False, depth=depth)
            return text if hidden == parsed else json.dumps(hidden, ensure_ascii=False)
        text = self._pairs(self.urls(text))
        for token in {match[0] for match in issued_tokens(text)}:
            text = text.replace(token, self._secret(token))
        return text

    def urls(self, text: str) -> str:
        """Hide the passwords, tokens and signatures of the URLs in any text."""
        return _URL.sub(self._url, text) if "://" in text else text

    def _value(self, value: Any, is_hidden: bool, depth: int) -> Any:
        if isinstance(value, Mapping | list | tuple) and depth > 2 * MAX_LEVELS:
            return HIDDEN
        if isinstance(value, Mapping):
            return {
                name: self._value(item, is_hidden or is_secret(str(name), item), depth + 1)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            if not is_hidden and all(isinstance(item, str) and item[:1] not in "{[" for item in value):
                return self.arguments(value)
            return [self._value(item, is_hidden, depth + 1) for item in value]
        if isinstance(value, str):
            return self._secret_text(value, depth) if is_hidden else self.text(value, depth)
        if is_hidden and isinstance(value, int) and not is_plain(str(value)):  # digits that were read as a number
            return self._secret(str(value))
        return value

    def _secret_text(self, text: str, depth: int = 0) -> str:
        """A program may print a part alone: the password of a DSN, or the token of `Bearer TOKEN`."""
        self.text(text, depth)
        if text.startswith(("Bearer ", "Basic ", "Token ")):
            self._secret(text.partition(" ")[2])
        return self._secret(text)

    def _secret(self, text: str) -> str:
        if is_plain(text):
            return text
        self.found.add(text)
        return HIDDEN

    def _url(self, url: re.Match[str]) -> str:
        text, shown, at = url[0], [], 0
        for login in logins(text):
            before = text[at : login.start()]
            scheme = before.removesuffix("://").lower()
            shown += [self._parameters(before), self._account(scheme, login["user"], login["password"])]
            at = login.end()
        return "".join([*shown, self._parameters(text[at:])])

    def _account(self, scheme: str, user: str, password: str | None) -> str:
        is_long = len(user) >= _TOKEN_LENGTH and not scheme.endswith(_CONTAINER_SCHEMES)
        stands_alone = scheme.endswith(("http", "https", "redis", "rediss")) and password in (None, "", "x-oauth-basic")
        if (is_long or stands_alone) and user not in ("", "git") and not _PLACEHOLDER.fullmatch(user):
            self.found.add(user)
            user = HIDDEN
        if password and not _PLACEHOLDER.fullmatch(password):
            self.found.add(password)
            password = HIDDEN
        return f"{user}@" if password is None else f"{user}:{password}@"

    def _parameters(self, text: str) -> str:
        """A parameter's value may be a URL with parameters of its own."""
        return "://".join(_PARAMETER.sub(self._parameter, part) for part in text.split("://"))

    def _parameter(self, pair: re.Match[str]) -> str:
        if is_secret_name(pair["name"]) or _SIGNATURE.fullmatch(pair["name"]):
            return f"{pair['name']}={self._secret(pair['value'])}"
        return pair[0]

    def _pairs(self, text: str) -> str:
        kept, at = [], 0
        for name in _NAME.finditer(text):
            called = name[1] or name[2]
            if name.start() < at or not is_secret_name(called):
                continue
            value = _VALUE.match(text, name.end())
            if value:
                start, end = value.span(value.lastindex or 0)
                found = text[start:end]
                kept += [text[at:start], self._secret(found) if is_secret(called, found) else found]
                at = end
        return "".join([*kept, text[at:]])


def secrets_in(*tables: Mapping[str, Any]) -> set[str]:
    """The secrets in these tables of settings or variables."""
    finder = SecretFinder()
    for table in tables:
        finder.settings(table)
    return finder.found


def masked_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with `***` for their secrets, also where another setting repeats one."""
    finder = SecretFinder()
    hidden = finder.settings(table)
    return dict(Redactor(finder.found).within(hidden))


def hide_urls(text: str) -> str:
    """The text with `***` for the passwords, tokens and signatures of its URLs."""
    return SecretFinder().urls(text)
