"""Telling which names stand for secrets, and masking secrets in text."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "***"
CUT_MARK = " [...] "  # stands where Covey has left out a part of a text

_SHORTEST = 4  # masking a shorter secret, such as "1", would garble a log and show what the secret is
_SHORTEST_LINE = 8  # of a secret, to be masked when it comes alone
_PLAIN = re.compile(r"(?i)(true|false|yes|no|on|off|none|null|-?\d{1,3}|-?\d?\.\d{1,6}|\de-\d{1,2}|\*+|)")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# What programs call a key, a salt or a token and nobody would keep secret: `val_loss`, `2024`, `<think>`.
_WORD_OR_NUMBER = re.compile(r"(?=.{1,20}$)([A-Za-z][a-z]*\d?(_[a-z]+\d?)*|\d{1,6})")
_PLAIN_VALUES = {"key": _WORD_OR_NUMBER, "salt": _WORD_OR_NUMBER, "token": re.compile(r"<\S{1,40}>|\[[A-Z_]{1,40}\]")}
_SECRET_WORDS = frozenset(
    {"secret", "secrets", "password", "passwords", "passwd", "passphrase", "passcode", "credential", "credentials"}
    | {"creds", "apikey", "accesskey", "secretkey", "privatekey", "authkey", "authorization", "bearer", "webhook"}
    | {"apitoken", "authtoken", "accesstoken", "hftoken", "clientsecret", "pgpassword", "dbpassword", "sshpass"}
)
_SECRET_ENDINGS = frozenset(
    {"token", "key", "pass", "pwd", "pw", "pat", "auth", "dsn", "cookie", "salt", "pepper", "sas", "jwt"}
)
_SECRET_PAIRS = frozenset(
    {("api", "key"), ("api", "keys"), ("access", "key"), ("private", "key"), ("connection", "string")}
    | {("api", "token"), ("api", "tokens"), ("access", "token"), ("access", "tokens"), ("auth", "token")}
    | {(use, "key") for use in ("encryption", "signing", "master", "license", "account", "hmac", "aes", "ssh")}
)
# In machine learning, most tokens and many keys are no secret: `pad_token`, `label_key`, `forward_pass`.
_PLAIN_BEFORE = {
    "token": {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "start", "end", "special", "per", "max", "min"}
    | {"image", "num", "first", "last", "next", "eot", "eod", "blank", "class", "placeholder", "padding"}
    | {"instance", "target", "initializer", "delimiter", "separator", "newline", "oov"},
    "key": {"label", "target", "text", "image", "input", "output", "metric", "sort", "group", "join", "partition"}
    | {"primary", "foreign", "cache", "column", "feature", "id", "public", "prompt", "split", "config", "index"}
    | {"data", "dataset", "loss", "score", "monitor", "weight", "weights", "state", "batch", "row", "merge", "time"}
    | {"answer", "question", "response", "content", "mask", "audio", "source", "object", "by", "best", "dict"}
    | {"x", "y", "img", "obs", "layer", "embedding", "item", "sample", "class", "stage", "cond", "date", "stratify"},
    "pass": {"forward", "backward", "first", "second", "single", "one", "two", "multi", "per", "low", "high", "band"}
    | {"num", "max"},
    "pwd": {"old"},
}
_ABOUT_A_SECRET = frozenset(
    {"file", "path", "dir", "folder", "name", "env", "var", "length", "column", "col", "field", "type", "method"}
    | {"mode", "size", "bits", "count", "threshold", "sharing", "ttl", "timeout", "enabled", "required", "helper"}
)


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a setting, variable or field of this name usually holds a secret.

    It goes by whole words, in any letter case: `HF_TOKEN`, `apiKey` and `db.password` do, while `max_tokens`,
    `tokenizer`, `pad_token` and `password_file` do not.
    """
    words = words_of(name)
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    before, last = ["", *words][-2:]
    return has_secret_word(name) or (last in _SECRET_ENDINGS and before not in _PLAIN_BEFORE.get(last, ()))


def has_secret_word(name: str) -> bool:
    """Whether a name has words that mean nothing but a secret, as `password` and `api_key` do, and `key` does not."""
    words = words_of(name)
    return bool(_SECRET_WORDS.intersection(words) or _SECRET_PAIRS.intersection(pairwise(words)))


def is_secret(name: str, value: object) -> bool:
    """As `is_secret_name`, but the value decides where a name has a plain meaning too, as in `key=accuracy`."""
    is_current_folder = name == "PWD" and str(value).startswith("/")  # to ODBC, that name means a password
    if is_current_folder or not is_secret_name(name):
        return False
    plain_value = _PLAIN_VALUES.get(words_of(name)[-1])
    if not plain_value or has_secret_word(name) or not isinstance(value, str | int):
        return True
    return not plain_value.fullmatch(str(value)) or "secret" in str(value).lower()


def words_of(name: str) -> list[str]:
    """The words of a name in any style, such as `apiKey` or `HF_TOKEN`, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def is_plain(value: str) -> bool:
    """Whether a value is no secret whatever its name: it is empty, a truth value or a small number."""
    return bool(_PLAIN.fullmatch(value.strip()))


class Redactor:
    """Masks known secrets in text, also as Python, JSON, a shell or a URL spells them. It is false if it has none."""

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
        self._spellings = [one for one in spellings if len(one) >= _SHORTEST and not is_plain(one)]
        self._held = ""

    def __bool__(self) -> bool:
        return bool(self._spellings)

    @property
    def longest(self) -> int:
        """The most bytes that a secret can take in a text."""
        return max((len(one.encode(errors="surrogatepass")) for one in self._spellings), default=0)

    def whole(self, text: str) -> str:
        """Mask a complete text. A cut made by a process that did not know the secrets widens over any part of one."""
        if not self:
            return text
        parts = self._masked(text).split(CUT_MARK)
        for at in range(len(parts) - 1):
            before, after = parts[at : at + 2]
            parts[at] = before[: min(_beginning(before, one) for one in self._spellings)]
            kept = min(_beginning(after[::-1], one[::-1]) for one in self._spellings)
            parts[at + 1] = after[len(after) - kept :]
        return CUT_MARK.join(parts)

    def within(self, value: Any) -> Any:
        """Mask each text in a value of JSON's kinds. The names in its tables stay."""
        if not self:
            return value
        if isinstance(value, dict):
            return {name: self.within(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.within, value))
        return self.whole(value) if isinstance(value, str) else value

    def piece(self, text: str, *, last: bool = False) -> str:
        """Mask the next piece of a stream. An end that may be the beginning of a secret is held back."""
        text = self._held + text
        cut = len(text) if last else min((_beginning(text, one) for one in self._spellings), default=len(text))
        cut = next((start for start, end in self._spans(text) if start < cut < end), cut)
        self._held = text[cut:]
        return self._masked(text[:cut])

    def blanked(self, data: bytes) -> bytes:
        """Put a star in place of each byte of a secret, so that offsets into the data stay true."""
        for one in sorted(self._spellings, key=len, reverse=True):
            secret = one.encode(errors="surrogatepass")
            data = data.replace(secret, b"*" * len(secret))
        return data

    def _masked(self, text: str) -> str:
        kept, at = [], 0
        for start, end in self._spans(text):
            kept.append(text[at:start])
            at = end
        return HIDDEN.join([*kept, text[at:]])

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Where the secrets are, in order. Those that overlap count as one."""
        found = []
        for one in self._spellings:
            end = 0
            while (start := text.find(one, end)) >= 0:
                end = start + len(one)
                found.append((start, end))
        spans: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
        return spans


def _spellings(secret: str) -> set[str]:
    secret = secret.strip()
    raw = secret.encode(errors="surrogatepass")
    as_json = {json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]}
    as_json |= {json.dumps(one)[1:-1] for one in as_json}  # as when SM_HPS is logged with the other variables
    in_python = {repr(raw)[2:-1], *(repr(one)[1:-1] for one in (secret, *as_json))}
    in_python |= {repr(f'"{one}')[2:-1] for one in (secret, *as_json)}  # in a text that has both kinds of quote
    in_urls = {quote(raw), quote(raw, safe=""), quote_plus(raw), unquote(secret)}
    in_shells = {secret.replace("'", "'\"'\"'"), secret.replace("'", "'\\''")}
    lines = {line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE}
    return {secret, *as_json, *in_python, *in_urls, *in_shells, *lines} if len(secret) >= _SHORTEST else set()


def _beginning(text: str, secret: str) -> int:
    """Where the longest end of the text starts that could go on to be the secret."""
    at = max(len(text) - len(secret), -1)
    while (at := text.find(secret[0], at + 1)) >= 0:
        if secret.startswith(text[at:]):
            return at
    return len(text)
