"""Which of a federated app's files `covey run` sends to a coordinator or to Ray."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core.console.terminal import say
from covey.core.sources import files_of, local_sources
from covey.core.storage import places
from covey.federated import declarations
from covey.federated.lifecycle.source import AppFile
from covey.protocol.bundles import bundle, server_files
from covey.protocol.bundles.selection import FileSelection, ProgramFiles, select

if TYPE_CHECKING:
    from covey.flower.project import FlowerProject


@dataclass(frozen=True)
class AppFiles:
    """A federated app's files, with the flags that decide which of them are sent.

    Attributes:
        file: The file that the app starts at.
        is_folder: The command names the app's folder, and not that file.
        flower: The Flower app, if `file` is the entry file that was made up for one.
        include: The values of --include.
        sites: The file of --sites.
        settings: The settings that the command gives.
        for_server: The files that go to the server function alone, by their settings' names.
    """

    file: AppFile
    is_folder: bool
    flower: "FlowerProject | None"
    include: Sequence[str]
    sites: Path | None
    settings: Mapping[str, object]
    for_server: Mapping[str, Path]

    def select(self) -> FileSelection:
        """Choose the files that every node gets, and say which stay."""
        root, flower = self.file.path.parent, self.flower
        sources = self._sources()
        program = ProgramFiles(
            root,
            sources,
            self.is_folder,
            words=list(self._text_settings().values()),
            include=[*self.include, *(flower.include if flower else declarations.included_by(sources))],
            needs=list(root.glob("pyproject.toml")),
            sites=self.sites,
            kept_back=[file for path in self.for_server.values() for file in server_files.files_of(path)],
            include_line='include = ["{}"] under [tool.covey]' if flower else 'App(include=["{}"])',
            offered=flower.offers if flower else lambda name: None,
        )
        return select(program)

    def advise_on_settings(self, selection: FileSelection) -> None:
        """Say how to send a file that a setting names. It is no mistake: the nodes may have files of that name."""
        root = selection.program.root
        for setting, text in self._text_settings().items():
            places_meant = (Path(os.path.normpath(base / places.expanded(text))) for base in (Path.cwd(), root))
            path = next((path for path in places_meant if os.path.exists(path)), None)  # noqa: PTH110
            if not path or setting in self.for_server or root.is_relative_to(path):
                continue
            name = selection.program.name_of(path)
            if any(sent == name or sent.startswith(f"{name}/") for sent in selection.sent):
                continue
            pair = shlex.quote(f"{setting}={os.path.relpath(path)}")
            say(f"the setting {setting} names {text}, which is not sent")
            say(f"  to send it to the server function alone: --server-file {pair}")
            if path.is_relative_to(root):
                say(f"  to send it to every node too, beside the code: {selection.program.how_to_include(name)}")

    @contextmanager
    def bundled(self, selection: FileSelection) -> Iterator[Path]:
        """Pack the chosen files into a temporary archive, and give its path."""
        entry = self.file.path
        with tempfile.TemporaryDirectory(prefix="covey-") as folder:
            archive = Path(folder, "bundle")
            stand_in = None if entry.exists() else Path(folder, "entry")  # a Flower app's entry file is made up
            if stand_in:
                stand_in.write_bytes(self.file.text)
            bundle.pack(entry.parent, selection.paths(), entry, archive, stand_in)
            yield archive

    def _sources(self) -> set[Path]:
        root, entries = self.file.path.parent, [self.file.path]
        if self.flower:
            modules = (reference.partition(":")[0] for reference in (self.flower.server, self.flower.client))
            entries = [path for module in modules for path in files_of(module, root)]
        return {path for entry in entries for path in local_sources(entry, root)}

    def _text_settings(self) -> dict[str, str]:
        defaults = self.flower.config if self.flower else declarations.text_defaults(self._sources())
        given = {name if self.flower else name.replace("-", "_"): value for name, value in self.settings.items()}
        settings = {**defaults, **given}
        return {name: text for name, text in settings.items() if isinstance(text, str) and text and text.isprintable()}
