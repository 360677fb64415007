"""Choosing the files that come back from a job's working folder."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from covey.core.storage import files
from covey.node.replicas.job_files.mirror import FileStamp, Mirror
from covey.protocol.bundles import packing
from covey.protocol.bundles.credentials import is_credential_file
from covey.protocol.job_files import working_names
from covey.protocol.states import WORK
from covey.protocol.stored_files import StoredFile

MAX_FILES = 10_000
MAX_BYTES = 100 << 30

# A .gitignore often names these, and they are what a job is run for.
_CHECKPOINT = re.compile(r"checkpoint|ckpt|epoch", re.IGNORECASE)
_MODEL = re.compile(
    r"model|weights"
    r"|\.(pt|pth|safetensors|distcp|h5|keras|pb|tflite|onnx|gguf|msgpack|eqx|pkl|pickle|joblib|skops|ubj|cbm)$",
    re.IGNORECASE,
)
_FILES_BESIDE_A_MODEL = 100  # a folder with more is data, unless they are called checkpoints
_FEW_FOLDERS = 10
_GROWING = re.compile(r"tfevents|\.(log|out|csv|tsv|jsonl)$")
_KEPT_OPEN = re.compile(r"tfevents|(\b|_)(logs?|locks?|metrics|wandb)(\b|_)|\.(out|err|pid)$", re.IGNORECASE)


class SkipReason(StrEnum):
    """Why a file is left out. Each value completes the words "left out, as"."""

    LIMIT = "past a limit"
    IGNORED = "ignored by a .gitignore"
    CACHE = "caches or environments"
    SECRET = "credentials"
    SPECIAL = "links to elsewhere, special or unreadable files, or unprintable names"


class WorkingLimits(NamedTuple):
    """The most that comes back from one working folder."""

    file_bytes: float
    files: float = MAX_FILES
    bytes: float = MAX_BYTES


@dataclass
class WorkingFiles:
    """What a job has made or changed in its working folder."""

    chosen: dict[str, FileStamp] = field(default_factory=dict)
    left_out: defaultdict[SkipReason, list[str]] = field(default_factory=lambda: defaultdict(list))


class WorkingMirror(Mirror):
    """Mirrors `folder/work`, less the files that were sent with the job and are unchanged.

    Make it before the job's first process starts. `folders_above` counts the folders, from `folder` upwards, that hold
    nothing but what the job writes there. Their files have names such as `work/_up/save/model.pt`.
    """

    def __init__(self, folder: Path, staging: Path, limits: WorkingLimits, folders_above: int = 0) -> None:
        super().__init__(folder, staging, [WORK])
        self.limits, self.path = limits, self.folder / WORK
        self._folders_above = folders_above
        self.top = self.path.parents[folders_above - 1] if folders_above else self.folder
        # The working folder and each above it, by name, with the folder below that is not to be entered from there.
        self._roots = {
            WORK + f"/{working_names.ABOVE}" * level: (None, self.path, *self.path.parents)[level]
            for level in range(folders_above + 1)
        }
        self.path.mkdir(parents=True, exist_ok=True)
        self._sent = super()._scan([WORK])

    def survey(self) -> WorkingFiles:
        """Look through the folder, and sort what is new or changed into what comes back and what does not."""
        survey, ignored, made = WorkingFiles(), set[str](), dict[str, FileStamp]()
        for name, is_ignored in self._walk(survey):
            stamp = self._stamp(name)
            if not stamp or not os.access(self.path_of(name), os.R_OK):
                survey.left_out[SkipReason.SPECIAL].append(name)
            elif name in self._restored and stamp == self._in_step.get(name):
                survey.chosen[name] = stamp
            elif stamp != self._sent.get(name):
                made[name] = stamp
                ignored.update([name] * is_ignored)
        models = _models_among(made)
        wanted = {name: stamp for name, stamp in made.items() if name in models or name not in ignored}
        survey.chosen |= within(self.limits, wanted, models)
        for name in made.keys() - survey.chosen.keys():
            survey.left_out[SkipReason.LIMIT if name in wanted else SkipReason.IGNORED].append(name)
        return survey

    def sent(self) -> dict[Path, FileStamp]:
        """The files that were sent with the job, as they were then."""
        return {Path(self.path_of(name)): stamp for name, stamp in self._sent.items()}

    def path_of(self, name: str) -> str:
        """Where the file of this name lies, which may be above the working folder."""
        if self._folders_above and name.startswith(f"{WORK}/{working_names.ABOVE}"):
            return os.path.normpath(self.path / working_names.path_of(name.removeprefix(f"{WORK}/")))
        return super().path_of(name)

    def _names(self, folders: Sequence[str]) -> Iterator[str]:
        return (self._name_in(WORK, name.removeprefix(f"{WORK}/")) for name in super()._names(folders))

    def _name_in(self, parent: str, path: str) -> str:
        return f"{parent}/{working_names.name_of(path) if self._folders_above and parent in self._roots else path}"

    def _wants(self, name: str, file: StoredFile, job: str) -> bool:
        if name in self._sent and self._stamp(name) == self._sent[name]:
            return file.job in ("", job)  # what this job was sent with is newer than what an earlier job has left
        return super()._wants(name, file, job)

    def _scan(self, folders: Sequence[str]) -> dict[str, FileStamp]:
        return self.survey().chosen

    def _is_log(self, name: str) -> bool:
        return bool(_GROWING.search(name))

    def _walk(self, survey: WorkingFiles) -> Iterator[tuple[str, bool]]:
        """Yield each file's name, and whether it is ignored. Caches and credentials go straight into `survey`."""
        queue = [(root, packing.IgnoreRules(), False) for root in self._roots]
        while queue:
            parent, inherited, parent_is_ignored = queue.pop()
            try:
                folder, below = Path(self.path_of(parent)), self._roots.get(parent)
                rules = inherited.within(folder)
                for entry in list(os.scandir(folder)):
                    if below and entry.name == below.name:
                        continue
                    name, is_folder = self._name_in(parent, entry.name), entry.is_dir(follow_symlinks=False)
                    reason = self._never_kept(name, entry, is_folder)
                    if reason:
                        is_news = entry.name != "__pycache__" and name not in self._sent
                        survey.left_out[reason] += [name + "/" * is_folder] * is_news
                        continue
                    is_ignored = parent_is_ignored or rules.ignore(entry.path, is_folder)
                    if is_folder:
                        queue.append((name, rules, is_ignored))
                    else:
                        yield name, is_ignored
            except (FileNotFoundError, NotADirectoryError):
                continue  # the job may delete a folder at any moment
            except OSError:
                survey.left_out[SkipReason.SPECIAL].append(f"{parent}/")

    @staticmethod
    def _never_kept(name: str, entry: os.DirEntry[str], is_folder: bool) -> SkipReason | None:
        if not files.stays_inside(name):
            return SkipReason.SPECIAL
        if packing.is_cache(entry.path, is_folder):
            return SkipReason.CACHE
        return SkipReason.SECRET if is_credential_file(entry.name) else None


def is_log_or_lock(name: str) -> bool:
    """Whether programs keep a file of this name open for as long as they run."""
    return bool(_KEPT_OPEN.search(name))


def _models_among(names: Collection[str]) -> set[str]:
    """The files that look like a model or a checkpoint, and those in a sub-folder with one, such as its config."""
    counts = Counter(map(_folder_of, names))
    few = [name for name in names if counts[_folder_of(name)] <= _FILES_BESIDE_A_MODEL]
    models = {*filter(_CHECKPOINT.search, names), *filter(_MODEL.search, few)}
    folders = set(map(_folder_of, models)) - {WORK}
    return models | {name for name in few if _folder_of(name) in folders}


def within(limits: WorkingLimits, stamps: Mapping[str, FileStamp], models: Collection[str]) -> dict[str, FileStamp]:
    """As many of the files as the limits allow: models first, and of those the newest."""
    names = [name for name, stamp in stamps.items() if stamp.size <= limits.file_bytes]
    names.sort(key=lambda name: (name not in models, -stamps[name].modified))
    if len(names) > limits.files:
        first = [name for name in names[: int(limits.files) // 2] if name in models]
        room, fitting = limits.files - len(first), set(first)
        for group in sorted(_groups(set(names) - fitting, 1, room), key=lambda group: (len(group), min(group))):
            if len(group) <= room:
                room -= len(group)
                fitting.update(group)
        names = [name for name in names if name in fitting]
    chosen, room = {}, limits.bytes
    for name in names:
        if stamps[name].size <= room:
            room -= stamps[name].size
            chosen[name] = stamps[name]
    return chosen


def _groups(names: Collection[str], depth: int, room: float) -> Iterator[list[str]]:
    """Split the files below one folder into groups that come back whole or not at all.

    A restarted job that found half of a data set would take it for all of it.
    """
    own, inner = list[str](), defaultdict[str, list[str]](list)
    for name in names:
        parts = name.split("/", depth + 1)
        (inner[parts[depth]] if len(parts) > depth + 1 else own).append(name)
    if own:
        yield own
    if len(inner) > _FEW_FOLDERS and depth > 1:  # such as a folder for each class
        yield [name for below in inner.values() for name in below]
        return
    for below in inner.values():
        yield from [below] if len(below) <= room else _groups(below, depth + 1, room)


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
