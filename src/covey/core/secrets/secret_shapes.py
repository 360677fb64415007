"""Secrets that show by their shape, whatever they are called: the login in a URL, and tokens of well-known issuers."""

import re
from collections.abc import Iterator

# People do not escape a password, so it may hold an @ or a /. It is not a port, an image's tag or a git path.
_LOGIN = re.compile(
    r"(?!git@)(?P<user>[^/:\[?#]*)(:(?!\d{1,5}[/?])(?P<password>[^/]*|[^@]*))?@(?!sha256:)"
    r"(?=[\w\[.%${}-]*+(?:[:/?#,;')\]]|$))"
)
# Not with a possessive group, which matches wrongly up to Python 3.11.4.
_AFTER_SCHEME = re.compile(r"""://([^\s"<>]*?)(?=://|[\s"<>]|$)""")

# Each begins with fixed text, which is quick to find.
_ISSUED = [
    re.compile(pattern)
    for pattern in (
        r"AKIA[A-Z0-9]{16}\b",
        r"AIza[\w-]{35}\b",
        r"gh[pousr]_[A-Za-z0-9]{30,}",
        r"github_pat_\w{40,}",
        r"glpat-[\w-]{20,}",
        r"hf_(?<!\whf_)[A-Za-z0-9]{30,}",
        r"sk-(?<![\w-]sk-)(?=[\w-]{0,60}[A-Za-z0-9]{20})[\w-]{20,}",
        r"xox[abprs]-\d[\w-]{10,}",
        r"hooks\.slack\.com/services/T\w+/B\w+/\w{20,}",
        r"eyJ(?<![\w-]eyJ)[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    )
]


def logins(text: str) -> Iterator[re.Match[str]]:
    """The part from `://` to `@` of each URL that has one. Its groups are `user`, and `password`, which may be None.

    There may be several in one word, as in a list, or in fsspec's `zip://a::ftp://b`.
    """
    for rest in _AFTER_SCHEME.finditer(text):
        login = _LOGIN.match(text, *rest.span(1))
        if login:
            yield login


def issued_tokens(text: str) -> Iterator[re.Match[str]]:
    """The keys and tokens that their issuers have made recognisable, but for placeholders such as `hf_xxxx`."""
    for pattern in _ISSUED:
        yield from (match for match in pattern.finditer(text) if "xxxx" not in match[0].lower())
