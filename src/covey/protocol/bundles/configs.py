"""Telling configuration from data that has been saved in the same format, such as a table in JSON or YAML."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from covey.core.text import toml

MAX_BYTES = 256 << 10
SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".properties")
SHARED_SUFFIXES = (".json", ".json5", ".txt", ".xml")  # of formats that hold data more often than settings

_MOST_VALUES = 20_000  # YAML's aliases can make a small file stand for any number
_FEW_WORDS = 10
_LONGEST_LIST = 1000
_LARGE_TABLE_ROWS = 30
_TABLE_SHARE = 0.7  # of a file's values, from which the file is that table and little else

_CONFIG_WORD = re.compile(r"\w*configs?|confs?|cfgs?|configurations?|settings?|hparams?|hyperparam(eter)?s?|hyps?")
_WEAKER_WORD = re.compile(r"options?|opts|params?|parameters|args|arguments|defaults|hyper")
_OUTPUT_FOLDER = re.compile(r"runs?|multirun|out(put)?s?|results?|logs?|checkpoints?|data(sets?)?|\..*")
_SETTING = re.compile(
    r"""
    (\w+_)?(lr|learning_rate|epochs|batch_size|optimizer|weight_decay|momentum|hidden(_size|_dim|_units)?|dropout)
    | (n|num|max)_(rounds|layers|heads|classes|workers|clients|steps|tokens|estimators|depth|iter)
    | rounds|layers|activation|kernel_size|scheduler|model_type|zero_optimization|_target_|_base_|defaults
    """,
    re.VERBOSE,
)
_PERSONAL = re.compile(
    r"(patient|subject)(_?(id|name))?|mrn|ssn|age|sex|gender|dob|(date_of_)?birth(_?date)?|diagnosis|(first|last)_?name"
)
_PEOPLE = re.compile(r"(patient|participant|mrn|ssn)s?(_?(ids?|numbers?|list))?$")
_ASSIGNMENT = re.compile(r"""\s*(--?\w|\[.*\]$|["']?[A-Za-z_][\w./ -]{0,80}["']?\s*[=:]|[\[\]{}<])""")


def is_config_folder(name: str) -> bool:
    """Whether a folder of this name holds configuration, as `conf` and `model_configs` do."""
    last = re.split(r"[\W_]", name.lower())[-1]
    return bool(_CONFIG_WORD.fullmatch(last) or last in ("param", "params"))


def is_configuration(name: PurePosixPath, text: str, *, is_named: bool, is_beside_code: bool) -> bool:
    """Whether a file holds settings: something must speak for that, and it must not be a table.

    Args:
        name: Its path from the project's folder.
        text: What it holds.
        is_named: The code or the job's arguments name it.
        is_beside_code: Its folder has code, and no series of such files, as there is with one for each patient.
    """
    suffix = name.suffix.lower()
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.stem).lower())
    folders = [part.lower() for part in name.parts[:-1]]
    is_in_config_folder = any(map(is_config_folder, folders))
    if any(map(_OUTPUT_FOLDER.fullmatch, folders)) and not (is_in_config_folder or is_named or is_beside_code):
        return False
    is_called_config = any(map(_CONFIG_WORD.fullmatch, words))
    is_expected = is_called_config or is_in_config_folder or any(map(_WEAKER_WORD.fullmatch, words))
    is_expected = is_expected or (suffix in SUFFIXES and (is_named or is_beside_code))
    try:
        document = _parse(text, suffix)
    except (ValueError, RecursionError):
        return is_expected and _is_made_of_assignments(text, is_strict=suffix in SHARED_SUFFIXES)
    if not isinstance(document, dict | list):
        is_one_value = is_called_config and len(text.split()) <= _FEW_WORDS and "\n" not in text.strip()
        return is_one_value or (is_expected and _is_made_of_assignments(text, is_strict=True))
    if isinstance(document, list) and _is_flat(document):  # names of classes or columns, or else ids or measurements
        return (is_called_config or is_in_config_folder) and not re.search(r"\d\d", text)
    shape = _Shape.of(document)
    if shape is None or shape.rows >= _LARGE_TABLE_ROWS or shape.has_person:
        return False
    if not is_expected:
        return shape.has_settings and not (shape.rows and suffix in SHARED_SUFFIXES)
    if shape.has_settings or (is_called_config and isinstance(document, dict)):
        return True
    return shape.cells < _TABLE_SHARE * shape.values or not shape.values


def is_sites_file(name: PurePosixPath, text: str) -> bool:
    """Whether a file tells where sites keep their data: `sites.toml`, or another that gives each table a `data`."""
    if name.name.lower() == "sites.toml":
        return True
    if name.suffix.lower() != ".toml" or _CONFIG_WORD.search(name.as_posix().lower()):
        return False
    try:
        document = toml.parse(text)
    except toml.BadToml:
        return False
    tables = [value for value in document.values() if isinstance(value, dict)]
    if not tables or not all(isinstance(table.get("data"), str) for table in tables):
        return False
    shape = _Shape.of(document)
    return not (shape and shape.has_settings)


def _parse(text: str, suffix: str) -> Any:
    """Raises ValueError for a format that has no parser here, as for a file that breaks its format's rules."""
    if suffix == ".json":
        return json.loads(text)
    if suffix == ".toml":
        return toml.parse(text)
    if suffix not in (".yaml", ".yml"):
        raise ValueError(suffix)
    import yaml

    try:
        documents = list(yaml.load_all(text, yaml.BaseLoader))  # which builds only text, lists and dicts
    except yaml.YAMLError as error:
        raise ValueError(suffix) from error
    return documents if len(documents) > 1 else next(filter(None, documents), {})


def _is_made_of_assignments(text: str, *, is_strict: bool) -> bool:
    """Whether text reads as settings, line by line. Rows of a table, of a log or of XML records do not."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(("#", ";", "//"))]
    beginnings = Counter(re.split(r"[=:>]", line, maxsplit=1)[0] for line in lines if len(line) > 3)
    most_repeats = max(beginnings.values(), default=0)
    if most_repeats >= _LARGE_TABLE_ROWS or (most_repeats > 1 and most_repeats == len(lines)):
        return False
    assignments = sum(bool(_ASSIGNMENT.match(line)) for line in lines)
    return assignments >= len(lines) * (0.8 if is_strict else 0.3)


@dataclass
class _Shape:
    """How much of a parsed document is tables."""

    values: int = 0
    cells: int = 0  # the values that lie in tables
    rows: int = 0  # of the longest table
    has_settings: bool = False  # a key such as `lr`
    has_person: bool = False  # a record such as {"age": 54, "sex": "f"}

    @classmethod
    def of(cls, document: Any) -> "_Shape | None":
        """None for a document with more values than configuration has."""
        shape = cls()
        for count, (node, is_in_table) in enumerate(shape._nodes(document)):
            if count > _MOST_VALUES or (isinstance(node, dict | list) and len(node) > _LONGEST_LIST):
                return None
            if isinstance(node, dict):
                keys = (re.sub(r"[.-]", "_", key.lower()) for key in node)
                shape.has_settings = shape.has_settings or any(map(_SETTING.fullmatch, keys))
                shape.has_person = shape.has_person or _is_person(node)
            elif not isinstance(node, list):
                shape.values += 1
                shape.cells += is_in_table
        return shape

    def _nodes(self, document: Any) -> Iterator[tuple[Any, bool]]:
        queue = [(document, False)]
        while queue:
            node, is_in_table = queue.pop()
            yield node, is_in_table
            if isinstance(node, dict | list):
                rows = _rows(node)
                self.rows = max(self.rows, rows)
                queue += ((child, is_in_table or bool(rows)) for child in _children(node))


def _rows(node: dict[str, Any] | list[Any]) -> int:
    """How many rows it has as a table, in any of the ways that pandas writes one, or else 0."""
    children = _children(node)
    records = [child for child in children if isinstance(child, dict)]
    fields = Counter(field for record in records for field in record)
    shared = [field for field, count in fields.items() if count >= max(2, 0.8 * len(children))]
    if len(shared) >= 2 or (shared and isinstance(node, list)):
        is_by_column = all(field.isdigit() for field in shared)
        return len(shared) if is_by_column else len(records)
    lengths = Counter(len(child) for child in children if isinstance(child, list) and _is_flat(child))
    length, count = max(lengths.items(), key=lambda item: item[1], default=(0, 0))
    if length < 2 or count < 2:
        return 0
    return count if isinstance(node, list) else length


def _is_person(record: dict[str, Any]) -> bool:
    """A schema has such keys too, but no number for any of them."""
    if any(_lists_people(key, value) for key, value in record.items()):
        return True
    values = [value for key, value in record.items() if _PERSONAL.fullmatch(key.lower())]
    return len(values) >= 2 and _is_flat(values) and any(re.search(r"\d\d", str(v)) for v in values if not _is_type(v))


def _lists_people(key: str, value: Any) -> bool:
    """As `"exclude_patients": ["MRN770001"]` does."""
    is_of_people = isinstance(value, list) and _PEOPLE.search(key.lower())
    return bool(
        is_of_people and any(re.search(r"\d{4}", str(one)) for one in value if not isinstance(one, dict | list))
    )


def _is_type(value: object) -> bool:
    return str(value).lower().startswith(("int", "uint", "float"))


def _children(node: dict[str, Any] | list[Any]) -> list[Any]:
    return list(node.values()) if isinstance(node, dict) else node


def _is_flat(values: list[Any]) -> bool:
    return not any(isinstance(value, dict | list) for value in values)
