"""Telling what does not come back from a working folder, and keeping on the node what may be of value."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from covey.core.console.terminal import printable
from covey.core.errors import counted, sample
from covey.core.storage.files import remove_tree
from covey.core.text.units import show_size
from covey.node.replicas.job_files.working import SkipReason, WorkingFiles, WorkingMirror
from covey.protocol.job_files.working_names import ABOVE
from covey.protocol.states import WORK

KEPT_DAYS = 30
_NAMES_SHOWN = 30
_FILES_OF_A_FOLDER_SHOWN = 3


def settle(mirror: WorkingMirror, survey: WorkingFiles, kept: Path, node: str) -> Iterator[str]:
    """Keep what is ignored or past a limit in the folder `kept`, and yield the lines for the job's log."""
    for reason in SkipReason:
        names = survey.left_out[reason]
        if not names:
            continue
        line = f"left out of the working folder's files, as {reason}: {_listed(names)}"
        if reason is SkipReason.LIMIT:
            limits = mirror.limits
            line += f". The limits are {show_size(int(limits.file_bytes))} for a file" * (limits.file_bytes < 2**62)
            line += f", and {limits.files:,} files or {show_size(int(limits.bytes))} in all" * (limits.bytes < 2**62)
        if reason in (SkipReason.LIMIT, SkipReason.IGNORED):
            sources = {name.removeprefix(f"{WORK}/"): Path(mirror.path_of(name)).resolve() for name in names}
            line += _keep({name: path for name, path in sources.items() if path.is_relative_to(mirror.top)}, kept, node)
        yield line


def settle_inputs(written: Mapping[str, Path], kept: Path, node: str) -> str:
    """Keep the files that a job has written to its inputs in the folder `kept`, and return the line for its log."""
    sources = {f"_inputs/{name}": path for name, path in written.items()}
    return f"left out, as written to the job's inputs: {_listed(written)}{_keep(sources, kept, node)}"


def sweep(parent: Path) -> None:
    """Delete the jobs' folders in `parent` that have been kept for long enough."""
    for folder in parent.glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > KEPT_DAYS * 86400:
                remove_tree(folder)


def _keep(sources: Mapping[str, Path], kept: Path, node: str) -> str:
    """Return the sentence that says where they are. They stay in place too, as a replica may yet start again."""
    try:
        kept.parent.mkdir(0o700, parents=True, exist_ok=True)
        sweep(kept.parent)
        kept.mkdir(exist_ok=True)
        for name, source in sources.items():
            target = kept / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            try:
                target.hardlink_to(source)
            except OSError:  # it is on another file system
                shutil.copy2(source, target)
        os.utime(kept)
    except OSError as error:
        return f". Node {node} could not keep them in {kept.absolute()}: {error.strerror}"
    return f". Node {node} keeps them for {KEPT_DAYS} days, in {kept.absolute()}"


def _listed(names: Iterable[str]) -> str:
    """The names, with a count in place of a sub-folder's many files."""
    groups = defaultdict(list)
    for name in sorted(name.removeprefix(f"{WORK}/") for name in names):
        parts = name.split("/")
        groups[tuple(parts[: parts.count(ABOVE) + 1])].append(name)
    shown = []
    for inner in groups.values():
        is_many = len(inner) > _FILES_OF_A_FOLDER_SHOWN
        shown += [f"{counted(len(inner), 'file')} in {os.path.commonpath(inner)}/"] if is_many else inner
    return printable(sample(shown, _NAMES_SHOWN)).replace("\n", " ")
