"""The runtimes that can be built: one TOML file each, Covey's own and then the user's."""

import hashlib
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from packaging.requirements import Requirement
from pydantic import BeforeValidator, Field, field_validator, model_validator

from covey.core.errors import UsageError, sample
from covey.protocol.fields import Strict, Words, shaped
from covey.protocol.reading import explained, refuse_unknown, spelling, spelt
from covey.protocol.runtimes import MAX_PACKAGES, REVISION, Image, Python, RuntimeName
from covey.protocol.states import Check
from covey.runtimes import ledger
from covey.runtimes.execution import requirements

SHIPPED = Path(__file__).with_name("shipped")
TRAINERS = Path(__file__).with_name("probes") / "trainers"
DEFAULT_FOLDER = Path("runtimes")
MAX_FILE_BYTES = 1 << 20

_TAGS = ["{version}-{device}-py{python}", "{version}-{device}-py{python}-{cuda}-{os}-v{revision}"]
_DISTRIBUTIONS = {"pytorch": ("torch",), "tensorflow": ("tensorflow", "tensorflow-cpu")}
_ALIASES = {"torch": "pytorch", "sklearn": "scikit-learn"}


def _lower(given: Any) -> Any:
    return given.strip().lower() if isinstance(given, str) else given


def _quoted(given: Any) -> Any:
    if isinstance(given, float):  # TOML reads 2.20 as 2.2
        raise ValueError('put it in quotes, as in "3.12", or a last zero would be lost')
    return str(given) if type(given) is int else _lower(given)


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | dict) else given


def _day(given: Any) -> Any:
    return given.strip().replace("/", "-") if isinstance(given, str) else given


_Word = Annotated[str, shaped(r"[a-z0-9][a-z0-9._-]{0,39}", "it takes letters, digits and . _ -")]
_Check = Annotated[Check, BeforeValidator(lambda given: spelling(given).replace("_", "-"))]
_List = BeforeValidator(_listed)


class Allowance(Strict):
    """An advisory that does not fail the security check, for a while."""

    id: Annotated[str, Field(min_length=1, max_length=100)]
    until: Annotated[date, BeforeValidator(_day)]
    reason: Annotated[Words, Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _check_form(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError("write it as an [[allow]] table, with its id, until and reason")
        return given


class Recipe(Strict):
    """A runtime's TOML file, checked: what to build, which checks it must pass, and how to tag it."""

    name: RuntimeName
    framework: Annotated[_Word, BeforeValidator(lambda given: _ALIASES.get(str(_lower(given)), _lower(given)))]
    version: Annotated[str, shaped(r"\d{1,9}(\.\d{1,9}){0,3}", 'write it like "2.21"'), BeforeValidator(_quoted)]
    python: Annotated[Python, BeforeValidator(_quoted)]
    device: str = "cpu"
    base: Image
    os: Annotated[_Word | None, BeforeValidator(_lower)] = None
    packages: Annotated[list[Words], Field(min_length=1, max_length=MAX_PACKAGES), _List]
    checks: Annotated[list[_Check] | None, _List] = None
    trainer: Path | None = None
    tags: Annotated[list[Words], Field(min_length=1, max_length=20), _List] = _TAGS
    allow: Annotated[list[Allowance], Field(max_length=1000), _List] = Field(default_factory=list)

    @field_validator("device")
    @classmethod
    def _read_device(cls, given: str) -> str:
        device = given.strip().lower()
        match = re.fullmatch(r"cuda[ _-]?(\d\d(?:\.\d)?)|cu(\d\d)(\d)?", device)
        if match:
            return f"cuda {match[1] or '.'.join(filter(None, match.group(2, 3)))}"
        if device != "cpu":
            raise ValueError('it takes "cpu", or CUDA with its version, such as "cuda 12.9"')
        return device

    @field_validator("packages")
    @classmethod
    def _read_packages(cls, lines: list[str]) -> list[str]:
        lines = requirements.checked(lines, "the list")
        by_url = next((need.name for need in map(Requirement, lines) if need.url), None)
        if by_url:
            raise ValueError(f"{by_url} is named by a URL; put its wheel in an index, or in PIP_FIND_LINKS")
        return lines

    @model_validator(mode="after")
    def _check(self) -> Self:
        if Check.GPU in self.required and not self.cuda:
            raise ValueError("checks: gpu needs a CUDA device")
        if self.trainer and not self.trainer.is_file():
            raise ValueError(f"trainer: there is no file {self.trainer}")
        if not self.trainer_file.is_file() and {*self.required} - {Check.SANITY, Check.SECURITY, Check.CONTRACT}:
            known = sample(sorted(path.stem for path in TRAINERS.glob("*.py")))
            raise ValueError(f"framework: Covey can train with {known}; for {self.framework}, name a `trainer` file")
        if not any(REVISION in tag for tag in self.templates()):
            raise ValueError("tags: one of them must hold {revision}, so that each release has a tag that never moves")
        return self

    @property
    def cuda(self) -> str | None:
        """The CUDA version, such as "12.9", or None for a CPU runtime."""
        return self.device.partition(" ")[2] or None

    @property
    def distributions(self) -> tuple[str, ...]:
        """The names under which the framework may be installed."""
        return _DISTRIBUTIONS.get(self.framework, (requirements.name_of(self.framework.rstrip("._-")),))

    @property
    def required(self) -> list[Check]:
        """The checks that promotion requires, in the order in which they run."""
        wanted = self.checks if self.checks is not None else {*Check} - (set() if self.cuda else {Check.GPU})
        return [check for check in Check if check in wanted]

    @property
    def trainer_file(self) -> Path:
        """The program that the checks train with: the recipe's own, or Covey's for its framework."""
        return self.trainer or TRAINERS / f"{self.framework}.py"

    @property
    def digest(self) -> str:
        """A hash of the fields that decide which packages the runtime holds, and how it is labelled."""
        said = self.model_dump_json(include={"name", "framework", "version", "python", "device", "packages"})
        return hashlib.sha256(said.encode()).hexdigest()

    def templates(self) -> list[str]:
        """The tags, with all but the revision filled in. A part that is empty takes its dash with it."""
        parts = {"name": self.name, "framework": self.framework, "version": self.version, "revision": REVISION}
        parts |= {"device": "gpu" if self.cuda else "cpu", "python": self.python.replace(".", "")}
        parts |= {"cuda": f"cu{self.cuda.replace('.', '')}" if self.cuda else "", "os": self.os or ""}

        def fill(match: re.Match[str]) -> str:
            if match[2] not in parts:
                raise ValueError(f"tags: there is no {{{match[2]}}}; a tag can hold: {', '.join(parts)}")
            return match[1] + parts[match[2]] if parts[match[2]] else ""

        tags = [re.sub(r"(-?)\{(\w*)\}", fill, tag.strip()) for tag in self.tags]
        odd = next((tag for tag in tags if not re.fullmatch(r"(?a)\w[\w.-]{0,99}", _first(tag))), None)
        if odd:
            raise ValueError(f"tags: {odd!r} is not a tag, which is up to 100 letters, digits and . _ -")
        return list(dict.fromkeys(tags))


def _first(template: str) -> str:
    return template.replace(REVISION, "1")


def files(folder: Path | None) -> dict[str, Path]:
    """The catalogue's files, by runtime name. A user's file takes the place of Covey's."""
    if folder and not folder.is_dir():
        raise UsageError(f"there is no catalogue folder {folder}")
    found = {path.stem: path for path in SHIPPED.glob("*.toml")}
    for path in sorted((folder or DEFAULT_FOLDER).glob("[!.]*.[tT][oO][mM][lL]")):
        name = path.stem.lower()
        earlier = found.get(name)
        if earlier and earlier.parent != SHIPPED:
            raise UsageError(f"{earlier} and {path} name the same runtime")
        found[name] = path
    return dict(sorted(found.items()))


def find(given: str, folder: Path | None) -> Recipe:
    """Read the recipe that a reference such as `pytorch:gamma` names."""
    name, known = ledger.split(given)[0], files(folder)
    if name not in known:
        raise UsageError(f"there is no runtime {name!r}; the catalogue has: {sample(list(known), 20)}")
    return read(known[name])


def read(path: Path) -> Recipe:
    """Read and check a runtime's file. Raises `UsageError`, naming the wrong field."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than a runtime's file may be, which is 1 MB")
    fields = spelt(requirements.read_toml(path), path)
    refuse_unknown(fields, Recipe.model_fields, str(path))
    if _lower(fields.get("name", path.stem)) != path.stem.lower():
        raise UsageError(f"{path}: name: a runtime is named by its file; rename that, or leave this field out")
    trainer = fields.get("trainer")
    if isinstance(trainer, str):
        fields["trainer"] = path.parent / trainer
    try:
        with explained():
            return Recipe(**{**fields, "name": path.stem.lower()})
    except UsageError as error:
        raise UsageError(f"{path}: {error}".replace("Field required", "it is missing")) from None
