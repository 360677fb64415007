"""Telling whether a file holds a credential, by its name or by what is written in it."""

import re
from collections.abc import Iterator
from fnmatch import translate

from covey.core.secrets.redaction import has_secret_word, is_secret_name, words_of
from covey.core.secrets.secret_shapes import issued_tokens, logins

_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", "*.pem", "*.key", "*.token", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keytab"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials"),
    *(".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", "kubeconfig*", "*.kubeconfig", "service?account*.json"),
)
_FILE = re.compile("|".join(map(translate, _FILES)), re.IGNORECASE)
_TEXT_FILE = re.compile(r"(\.?[^.]+)(\.(json|ya?ml|toml|ini|cfg|conf|txt))?", re.IGNORECASE)

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY( BLOCK)?-----(\\n|\s)+[\w+/]")
# A connection string as PostgreSQL's clients or ODBC take it: "host=db password=X", "UID=me;PWD=X".
_CONNECTION_PASSWORD = re.compile(
    r"""(?i)\b(?:host|dbname|user|port|uid|user id|server|database)=[^\s"',;]{1,200}"""
    r"""[ ;](?:password|pwd)=([^\s"';]{1,200})"""
)
_URL_PARAMETER = re.compile(r"""[?&;]([\w-]{1,60})=([^\s&;"'<>]{8,500})""")
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,100}+)"
_QUOTED = r"""[bru]?(?P<quote>["'])(?P<value>[^"'\n]{1,500})(?P=quote)"""
_IN_CODE = [
    re.compile(rf"""{_NAME}["']?\]?(: ?(str|bytes|Final)[\w\[\] |]{{0,20}})? {{0,40}}[=:] {{0,40}}{_QUOTED}"""),
    re.compile(rf"""(getenv|environ\.get|environ\.setdefault)\(\s*["']{_NAME}["'],\s*(default=)?{_QUOTED}"""),
    re.compile(rf"""add_argument\(\s*["']{_NAME}["'],[^()]{{0,200}}?default={_QUOTED}"""),
]
_IN_CONFIG = [
    re.compile(rf"""{_NAME}["']?[ \t]{{0,40}}[=:][ \t]{{0,40}}{_QUOTED}"""),
    re.compile(rf"""{_NAME}[ \t]{{0,40}}(=|:[ \t]|>)[ \t]{{0,40}}(?P<value>[^\s"'#\[<,][^\s,<]{{0,500}})"""),
    re.compile(rf"""{_NAME}: [|>][+-]?\s+(?P<value>\S{{1,500}})"""),
]
_PLACEHOLDER = re.compile(
    r"""
    [\W_]* | (none|null|nil|true|false|yes|no|on|off|auto|default|required|optional|str|string|test|n/?a)\W?
    | [$!@%*&]\{?[A-Za-z_]+\}? | \$\d | \$[A-Z_0-9]+ | .*(\$[{(]|\{\w*\}|\{\w+[.\[(]|\{\{|%\(|<.*>|\.\.\.|\*\*\*|xxx).*
    | \[.*\] | (env|vault|file|arn|op):.* | (os\.)?(environ|getenv).*
    | (.*[\W_])?(your|changeme|change.me|replace|insert|example|dummy|fake|placeholder|todo|empty|unused|here
        |redacted|not.(needed|set|used|required))([\W_].*)?
    | [~.]{0,2}/[\w.-]+(/[\w.-]+)* | [\w./-]+\.(json|ya?ml|toml|txt|pem|key|env|ini|cfg|db)  # where the secret is kept
    """,
    re.IGNORECASE | re.VERBOSE,
)
_STANDS_FOR_A_PASSWORD = re.compile(r"(my)?(pass(word|wd)?|pwd?|token)|%s|[A-Z_]*(PASS(WORD)?|TOKEN)")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9+]{16,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")


def is_credential_file(name: str) -> bool:
    """Whether files or folders of this name usually hold credentials, as `.env` and `secrets.yaml` do."""
    if _FILE.match(name):
        return True
    text_file = _TEXT_FILE.fullmatch(name)
    return bool(text_file and (text_file[1].lower() == "token" or _can_only_be_secret(text_file[1])))


def credential_line(text: str, *, is_code: bool) -> int | None:
    """The number of a line that has a password, a key or a token written out, if there is one.

    In code, only quoted text is a value. A placeholder or a reference to a variable is no credential.
    """
    position = next(_credentials(text, is_code), None)
    return None if position is None else text.count("\n", 0, position) + 1


def _credentials(text: str, is_code: bool) -> Iterator[int]:
    yield from (match.start() for match in (*_PRIVATE_KEY.finditer(text), *issued_tokens(text)))
    for login in logins(text):
        user, password = login["user"], login["password"] or ""
        is_token = text.endswith("https://", 0, login.start()) and _looks_random(user)
        is_demo = user == password and text.startswith(("localhost", "127.0.0.1"), login.end())
        if is_token or (_is_password(password) and not is_demo):
            yield login.start()
    yield from (match.start() for match in _CONNECTION_PASSWORD.finditer(text) if _is_password(match[1]))
    for match in _URL_PARAMETER.finditer(text):
        is_signature = match[1].lower().endswith(("sig", "signature")) and _looks_random(match[2])
        if is_signature or _is_credential(match[1], match[2]):
            yield match.start()
    for pattern in _IN_CODE if is_code else _IN_CONFIG:
        for match in pattern.finditer(text):
            value = match["value"].strip().removeprefix("Bearer").removeprefix("Basic").strip()
            is_sentence = is_code and " " in value
            if not is_sentence and _is_credential(match["name"], value):
                yield match.start()


def _is_password(value: str) -> bool:
    """Not what code puts together, as in `'db://me:' + password + '@host'` and `http://host:$PORT/@me`."""
    first = value.partition("/")[0]
    return not ("'" in value or _STANDS_FOR_A_PASSWORD.fullmatch(first) or _PLACEHOLDER.fullmatch(first))


def _is_credential(name: str, value: str) -> bool:
    """The less a name says, the more its value must look like a secret: `key = "num-examples"` is none."""
    name = name.removesuffix("-data")  # as in a kubeconfig
    if not is_secret_name(name) or _PLACEHOLDER.fullmatch(value):
        return False
    names_a_variable = re.fullmatch(r"[A-Z_]+", value) and is_secret_name(value)
    repeats_the_name = _repeats(value, name) and not re.search(r"\d", value)
    if names_a_variable or repeats_the_name:
        return False
    if _can_only_be_secret(name):
        return len(value) >= 4
    if not words_of(name)[-1].endswith(("token", "pass", "pwd")):
        return _looks_random(value)
    is_word_or_number = re.fullmatch(r"[A-Za-z_.]{1,24}|[\d.e-]{1,12}", value)
    return len(value) >= 6 and not is_word_or_number


def _repeats(value: str, name: str) -> bool:
    """As in `PASSWORD_FIELD = "password"` and `api_key = "my-api-key"`."""
    words = {word.removesuffix("s") for word in words_of(value)} - {"my", "value"}
    return bool(words) and words <= {word.removesuffix("s") for word in words_of(name)}


def _can_only_be_secret(name: str) -> bool:
    """As `db_password` and `api_key` can, and unlike `sos_token`, `state_key` and `secret_sharing`."""
    words = words_of(name)
    return bool(words) and is_secret_name(words[-1]) and has_secret_word("_".join(words[-2:]))


def _looks_random(value: str) -> bool:
    runs = (match[0] for match in _RANDOM_RUN.finditer(value))
    return any(len(re.findall(r"\d+", run)) >= 2 and not run.isdigit() for run in runs)
