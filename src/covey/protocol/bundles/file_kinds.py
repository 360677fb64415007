"""Deciding which files of a project are code or small configuration. Whatever is not known to be either stays."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from covey.core.text import toml
from covey.protocol.bundles import configs
from covey.protocol.bundles.credentials import credential_line, is_credential_file
from covey.protocol.bundles.packing import Withheld

MAX_CONFIGS_IN_A_FOLDER = 200

_MAX_CODE_BYTES = 16 << 20
_HEAD_BYTES = 200  # enough to know a private key by
_SERIES = 3  # so many files whose names differ only in a number are a series
_SHELL = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_CODE = frozenset(
    {*_SHELL, ".py", ".pyi", ".pyx", ".pxd", ".pxi", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".f90"}
    | {".rs", ".go", ".java", ".scala", ".js", ".mjs", ".ts", ".r", ".jl", ".lua", ".pl", ".stan", ".sql", ".proto"}
    | {".cmake", ".mk", ".jinja", ".jinja2", ".j2"}
)
# What builds a project, or is read by its build.
_PROJECT_FILE = re.compile(
    r"pyproject\.toml|setup\.cfg|manifest\.in|py\.typed|cargo\.(toml|lock)|cmakelists\.txt|makefile|dockerfile"
    r"|([\w-]*[_-])?(requirements|constraints)([_.-][\w.-]*)?\.(txt|in)|(.*/)?requirements/[\w.-]+\.(txt|in)"
    r"|(readme|licen[cs]e|copying|notice|changelog|version)([_.-](md|rst|txt|mit|apache))*"
)
_SQL_ROWS = re.compile(r"\bvalues\s*\(\s*['\d]|\bfrom\s+stdin\b", re.IGNORECASE)
_CONFIG = frozenset({*configs.SUFFIXES, *configs.SHARED_SUFFIXES})


class FileKinds:
    """Judges the files of one project, by their paths from its folder.

    Args:
        root: The project's folder.
        files: All that are to be judged, since a file's neighbours tell something about it.
        named: Those that the code or the job's arguments name.
        sites: The command's own sites file, if it has one.
    """

    def __init__(self, root: Path, files: Collection[str], named: Collection[str], sites: Path | None) -> None:
        self._root, self._named = root, named
        self._code_folders = {"", *(_folder(name) for name in files if _suffix(name) in _CODE)}
        candidates = [name for name in files if _suffix(name) in _CONFIG]
        self._configs_in = Counter(map(_folder, candidates))
        self._series = Counter(map(_without_numbers, candidates))
        sites_files = [root / name for name in {*candidates, "sites.toml"} if self._is_sites_file(name)]
        sites_files += [sites.resolve()] if sites else []
        self._of_sites = {path for file in sites_files for path in (file, *_named_by_sites(file))}
        self._of_sites -= {root, *root.parents}

    def objection(self, name: str) -> Withheld | None:
        """Why a file must stay, or None if it may go."""
        suffix = _suffix(name)
        if suffix not in _CODE and is_credential_file(name.rpartition("/")[2]):
            return Withheld.CREDENTIAL
        if suffix and suffix not in _CODE and suffix not in _CONFIG and suffix != ".so" and not _is_project_file(name):
            return Withheld.DATA
        try:
            return self._judge(name, suffix)
        except OSError:
            return Withheld.UNREADABLE

    def _judge(self, name: str, suffix: str) -> Withheld | None:
        path = self._root / name
        if suffix == ".so":
            return None if _begins(path, b"\x7fELF") else Withheld.DATA
        is_script = not suffix and os.access(path, os.X_OK) and _begins(path, b"#!")
        if suffix in _CODE or is_script or _is_project_file(name):
            text = _text(path, _MAX_CODE_BYTES)
            is_fit = text is not None and not (suffix == ".sql" and _SQL_ROWS.search(text))
        elif not suffix or (self._configs_in[_folder(name)] > MAX_CONFIGS_IN_A_FOLDER and name not in self._named):
            return Withheld.DATA
        elif self._of_sites.intersection((path, *path.parents)):
            return Withheld.SITES
        else:
            text = _text(path, configs.MAX_BYTES)
            is_fit = text is not None and self._is_configuration(name, text)
        if text and _credential_line(name, text):
            return Withheld.CREDENTIAL
        return None if is_fit else Withheld.DATA

    def _is_configuration(self, name: str, text: str) -> bool:
        is_beside_code = _folder(name) in self._code_folders and self._series[_without_numbers(name)] < _SERIES
        return configs.is_configuration(
            PurePosixPath(name), text, is_named=name in self._named, is_beside_code=is_beside_code
        )

    def _is_sites_file(self, name: str) -> bool:
        if _suffix(name) == ".toml":
            with suppress(OSError):
                return configs.is_sites_file(PurePosixPath(name), _text(self._root / name, _MAX_CODE_BYTES) or "")
        return False


def holds_credential(root: Path, name: str) -> bool:
    """Whether a file of any kind is a credential by its name, or is code or configuration with one in it."""
    is_by_name = _suffix(name) not in _CODE and is_credential_file(name.rpartition("/")[2])
    return is_by_name or bool(line_of_credential(root, name))


def line_of_credential(root: Path, name: str) -> int | None:
    """Where a file has a credential written out, if it has. Of data, only the beginning is read."""
    suffix = _suffix(name)
    with suppress(OSError):
        if suffix in _CODE or suffix in _CONFIG:
            return _credential_line(name, _text(root / name, _MAX_CODE_BYTES) or "")
        with (root / name).open("rb") as file:
            return credential_line(file.read(_HEAD_BYTES).decode(errors="replace"), is_code=True)
    return None


def _credential_line(name: str, text: str) -> int | None:
    suffix = _suffix(name)
    quotes_its_values = suffix in (".md", ".rst") or (suffix in _CODE and suffix not in _SHELL)
    return credential_line(text, is_code=quotes_its_values)


def _named_by_sites(file: Path) -> Iterator[Path]:
    """What a sites file's values may stand for, from its own folder or from the current one."""
    with suppress(OSError, toml.BadToml):
        queue: list[Any] = [toml.parse(_text(file, _MAX_CODE_BYTES) or "")]
        while queue:
            value = queue.pop()
            if isinstance(value, Mapping | list):
                queue += value.values() if isinstance(value, Mapping) else value
            elif isinstance(value, str) and value.isprintable():
                yield from (Path(os.path.realpath(base / value)) for base in (file.parent, Path.cwd()))


def _text(path: Path, most_bytes: int) -> str | None:
    """None for a file that is too large, or is not text."""
    import webencodings

    if path.stat().st_size > most_bytes:
        return None
    text = str(webencodings.decode(path.read_bytes(), "utf-8")[0])
    return None if "\0" in text else text


def _begins(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(mark)) == mark


def _is_project_file(name: str) -> bool:
    name = name.lower()
    return bool(_PROJECT_FILE.fullmatch(name.rpartition("/")[2]) or _PROJECT_FILE.fullmatch(name))


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _without_numbers(name: str) -> str:
    folder, _, own = name.rpartition("/")
    return f"{folder}/{re.sub(r'[0-9]+', '0', own)}"
