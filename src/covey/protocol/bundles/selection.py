"""Choosing the files that go with a job: its code, its small configuration, and what is included on purpose."""

import glob
import os
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from covey.core.console.terminal import say
from covey.core.errors import UsageError, counted, sample
from covey.core.storage import places
from covey.protocol.bundles import packing
from covey.protocol.bundles.file_kinds import FileKinds, holds_credential, line_of_credential
from covey.protocol.bundles.named_files import named_files
from covey.protocol.bundles.opened_files import OpenedFile, opened_files
from covey.protocol.bundles.packing import Listing, Withheld

_NOT_WORTH_LISTING = (".gitignore", ".gitattributes", ".gitkeep", ".dockerignore", ".python-version", "uv.lock")


@dataclass(frozen=True)
class ProgramFiles:
    """What is known of a job's files before any is chosen.

    Attributes:
        root: The folder that the bundle is made from.
        sources: The files that it starts at, and the modules that they import.
        is_whole_folder: All code and configuration below `root` goes, and not only what the sources name.
        words: Its arguments and the like, which may name files.
        include: Paths and patterns, from `root`, of what goes on purpose.
        needs: Other files without which it cannot start, such as its pyproject.toml.
        script: The source that is run as `__main__`, if one is.
        directory: Where it starts, if that is among its own files.
        sites: The command's sites file.
        kept_back: Files that must not go, whatever they are.
        stays_here: The bundle does not leave this machine, so data goes into it too.
        include_line: Another way than the flag to include the file `{}`, for messages.
        offered: What a list of the project's own says of a file: that it goes, that it stays, or nothing.
    """

    root: Path
    sources: Collection[Path]
    is_whole_folder: bool
    words: Sequence[str] = ()
    include: Sequence[str] = ()
    needs: Collection[Path] = ()
    script: Path | None = None
    directory: Path | None = None
    sites: Path | None = None
    kept_back: Collection[Path] = ()
    stays_here: bool = False
    include_line: str = ""
    offered: Callable[[str], bool | None] = lambda name: None

    def name_of(self, path: Path) -> str:
        """A file's path from the root."""
        return os.path.relpath(path, self.root)

    def how_to_include(self, name: str) -> str:
        """The words that send a file or a folder."""
        flag = f"--include {shlex.quote(name)}"
        quoted = name.replace("\\", "\\\\").replace('"', '\\"')
        return f"{flag}, or {self.include_line.format(quoted)}" if self.include_line else flag


@dataclass
class FileSelection:
    """The files that go and those that stay, by their paths from the program's folder."""

    program: ProgramFiles
    sent: set[str] = field(default_factory=set)
    withheld: dict[str, Withheld] = field(default_factory=dict)

    def paths(self) -> list[Path]:
        """The files that go, sorted."""
        return sorted(self.program.root / name for name in self.sent)

    def listed(self) -> list[str]:
        """A few lines that say what stays and why, however much that is, and how to send it."""
        lines, examples = [], []
        for reason in Withheld:
            names = sorted(name for name, why in self.withheld.items() if why is reason)
            names = [name for name in names if name.rpartition("/")[2] not in _NOT_WORTH_LISTING]
            if names:
                lines.append(f"not sent ({reason.value}): {sample(_by_folder(names))}")
                examples.append(min(names, key=lambda name: name.count("/")))
        return [*lines, f"to send one, add {self.program.how_to_include(examples[0])}"] if lines else []


def select(program: ProgramFiles) -> FileSelection:
    """Choose a program's files, and say which stay. Raises `UsageError` if it plainly needs one of those."""
    selection = FileSelection(program)
    _add_code_and_configuration(selection)
    for pattern in program.include:
        _add_included(selection, pattern)
    kept_back = {os.path.realpath(path) for path in program.kept_back}
    for name in [*selection.sent, *selection.withheld] if kept_back else ():
        if os.path.realpath(program.root / name) in kept_back:
            selection.sent.discard(name)
            selection.withheld.pop(name, None)
    selection.withheld = {name: why for name, why in selection.withheld.items() if name not in selection.sent}
    _check_needs(selection)
    _check_opened_files(selection)
    for line in selection.listed():
        say(line)
    return selection


def _add_code_and_configuration(selection: FileSelection) -> None:
    program, root = selection.program, selection.program.root
    own = {program.name_of(path) for path in (*program.sources, *program.needs)}
    named = {program.name_of(path) for path in named_files(program.sources, root, program.words)}
    listing = Listing(root) if program.is_whole_folder else None
    if listing:
        files = [*listing.files, *_imported_from_closed_folders(own, listing)]
        selection.withheld |= listing.withheld
    else:
        files = sorted(own | named)
    kinds = FileKinds(root, files, named, program.sites)
    for name in files:
        reason = kinds.objection(name)
        if name in own and reason is Withheld.DATA:  # a program that the command names, in whatever form
            reason = None
        if program.stays_here and (reason is not Withheld.CREDENTIAL or name in own or name in named):
            reason = None
        is_offered = program.offered(name)
        if is_offered is False:
            reason = Withheld.EXCLUDED
        elif is_offered and reason is Withheld.DATA and not holds_credential(root, name):
            reason = None
        if not reason and (listing or name not in own):
            reason = _objection_to_place(root, name, kinds, listing)
        if reason:
            selection.withheld[name] = reason
        else:
            selection.sent.add(name)


def _imported_from_closed_folders(own: Collection[str], listing: Listing) -> list[str]:
    """A folder such as `credentials` or `wandb` stays for its name, but a module in it is judged by what it holds."""
    closed = tuple(name for name, why in listing.withheld.items() if why in (Withheld.CREDENTIAL, Withheld.RUN))
    return sorted(name for name in own if name.startswith(closed))


def _objection_to_place(root: Path, name: str, kinds: FileKinds, listing: Listing | None) -> Withheld | None:
    """Why a file that is fit to go must stay all the same: git ignores it, or it is a link to one that stays."""
    path = root / name
    if listing.is_ignored(name) if listing else packing.is_ignored(path, root):
        return Withheld.IGNORED
    if not packing.is_file_within(path, root):
        return Withheld.LINK
    target = path.resolve()
    return kinds.objection(str(target.relative_to(root))) if target != path else None


def _add_included(selection: FileSelection, pattern: str) -> None:
    """A credential, or a link that leads out of the folder, goes only by its own name."""
    root = selection.program.root

    @cache
    def is_closed(folder: Path) -> bool:
        """A wildcard does not reach into folders of credentials, caches or earlier runs."""
        if folder == root:
            return False
        is_special = packing.folder_objection(folder) or packing.is_cache(str(folder), is_folder=True)
        return bool(is_special and folder.name not in pattern.split("/")) or is_closed(folder.parent)

    for match, is_by_name in _matches(root, pattern):
        name = selection.program.name_of(match)
        if is_by_name and match.is_file():
            selection.sent.add(name)
            continue
        if not is_by_name and is_closed(match if match.is_dir() else match.parent):
            continue
        if match.is_dir() and not match.is_symlink():
            listing = Listing(root, "" if match == root else name, uses_gitignore=False)
            selection.withheld.pop(f"{name}/", None)
            selection.withheld |= listing.withheld
            files = listing.files
        elif packing.is_file_within(match, root):
            files = [name]
        elif is_by_name:
            raise UsageError(f"cannot include {pattern}: it is a link to a folder, or no regular file; copy it here")
        else:
            files, selection.withheld[name] = [], Withheld.LINK
        for file in files:
            if file not in selection.sent and holds_credential(root, file):
                selection.withheld[file] = Withheld.CREDENTIAL
            else:
                selection.sent.add(file)


def _matches(root: Path, pattern: str) -> list[tuple[Path, bool]]:
    """What a pattern stands for, and whether it is that file's own name. A shell completes from the current folder."""
    if not pattern.strip() or "\0" in pattern:
        raise UsageError("include takes a file, a folder or a pattern such as 'data/*.csv'")
    outside = None
    for base in (root, Path.cwd()):
        exact = Path(os.path.normpath(base / places.expanded(pattern)))
        is_by_name = os.path.lexists(exact)
        found = [exact] if is_by_name else [base / one for one in _glob(pattern, base)]
        found = [_without_linked_folders(path, root) for path in found]
        inside = [path for path in found if path.is_relative_to(root)]
        if inside:
            return [(path, is_by_name) for path in inside]
        outside = outside or next(iter(found), None)
    if outside:
        raise UsageError(f"cannot include {pattern}: it is outside {root}, the folder that is sent; copy it there")
    raise UsageError(f"cannot include {pattern}: nothing in {root} matches it")


def _without_linked_folders(path: Path, root: Path) -> Path:
    """A link to a file keeps its own name."""
    return root if os.path.realpath(path) == str(root) else Path(os.path.realpath(path.parent), path.name)


def _glob(pattern: str, base: Path) -> list[str]:
    return glob.glob(pattern, root_dir=base, recursive=True)  # noqa: PTH207


def _check_needs(selection: FileSelection) -> None:
    program = selection.program
    for name in sorted(map(program.name_of, (*program.sources, *program.needs))):
        if selection.withheld.get(name) is Withheld.CREDENTIAL:
            raise _credential_error(program, name, "the job needs")


def _check_opened_files(selection: FileSelection) -> None:
    program = selection.program
    sources = [path for path in program.sources if path.suffix == ".py" and program.name_of(path) in selection.sent]
    for opened in opened_files(sources, program.script, program.directory):
        name = _unsent(selection, opened)
        if not name:
            continue
        where = f"{program.name_of(opened.source)}, line {opened.line}, opens"
        if selection.withheld.get(name) is Withheld.CREDENTIAL:
            raise _credential_error(program, name, where)
        reason = selection.withheld.get(name, Withheld.DATA)
        raise UsageError(
            f"{where} {name}, which is not sent unless you ask ({reason.value}). Nothing has been sent. "
            f"If every machine that runs the job may have it, add {program.how_to_include(name)}"
        )


def _credential_error(program: ProgramFiles, name: str, who: str) -> UsageError:
    line = line_of_credential(program.root, name)
    return UsageError(
        f"{who} {name}, which seems to hold a password, key or token{f' in line {line}' if line else ''}. "
        "Nothing has been sent. Take the secret out, and give it to the job with --secret NAME, or to a federated app "
        "as a setting or in a site's config; or, if every machine that runs the job may have it, "
        f"add {program.how_to_include(name)}"
    )


def _unsent(selection: FileSelection, opened: OpenedFile) -> str | None:
    """The name of what the code opens, if that is here and none of it would be there."""
    root = selection.program.root
    if root not in opened.path.parents:
        return None
    name = selection.program.name_of(opened.path)
    matches = [name] if os.path.lexists(opened.path) else _glob(name, root)
    folders = tuple(f"{match}/" for match in matches if (root / match).is_dir())
    is_sent = selection.sent.intersection(matches) or any(one.startswith(folders) for one in selection.sent)
    has_files = any(True for match in matches for _ in _files_of(root / match))
    return name if has_files and not is_sent else None


def _files_of(path: Path) -> Iterator[Path]:
    yield from [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))


def _by_folder(names: Iterable[str]) -> list[str]:
    """The names, with a count in place of those that share a folder at the top with many others."""
    names = list(names)
    counts = Counter(name.partition("/")[0] for name in names)
    few = sorted((name for name in names if counts[name.partition("/")[0]] <= 3), key=lambda name: "/" in name)
    return [f"{top}/ ({counted(count, 'file')})" for top, count in counts.items() if count > 3] + few
