"""Keeping every replica's version of a file that several have written to a folder that they share on this node."""

import filecmp
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import covey.runtimes
from covey.core.storage import files
from covey.node.replicas.job_files.mirror import Mirror
from covey.protocol import stored_files
from covey.protocol.bundles.credentials import is_credential_file
from covey.protocol.job_files import working_names
from covey.protocol.states import MODEL_FOLDER, OUTPUT_FOLDERS, REPLICAS_FOLDER, WORK

GUARD = Path(covey.runtimes.__file__).with_name("guard")  # goes on a program's PYTHONPATH, and sets the versions aside


class SharedFolders:
    """A job's model folder in `out`, and its working folder `start` with all that lies in `top`.

    The versions that are set aside go to `folder`. Nothing in `ours` is guarded, unless it is in one of those.
    """

    def __init__(self, folder: Path, out: Path, start: Path, top: Path, ours: Path) -> None:
        self._folder, self._out, self._ours = folder.resolve(), out.resolve(), ours.resolve()
        self._start, self._top = start.resolve(), top.resolve()
        self.versions = self._folder / "versions"
        self.mirror: Mirror | None = None  # of the versions that have become outputs, once there are any
        self._users: set[str] = set()  # the replicas that have started, and have yet to save their outputs
        self._turn = threading.Lock()

    def variables(self, replica: str) -> dict[str, str]:
        """What the guard in a replica's programs needs to know."""
        with self._turn:
            self._users.add(replica)
            self.versions.mkdir(parents=True, exist_ok=True)
        folders = [(self._out / name, name == MODEL_FOLDER) for name in OUTPUT_FOLDERS]
        folders += [(self._folder, False), (self._top, True), (self._ours, False)]
        folders.sort(key=lambda pair: -len(pair[0].parts))
        prefixes = [(f"{path}/", is_guarded) for path, is_guarded in folders]
        named = {name: f"{self._out / name}/" for name in OUTPUT_FOLDERS} | {WORK: f"{self._top}/"}
        settings = {"replica": replica, "versions": str(self.versions), "folders": prefixes, "named": named}
        return {"COVEY_SHARED_FOLDERS": json.dumps(settings)}

    def settle(self, first: str, comes_back: Callable[[str], bool]) -> Iterator[str]:
        """Give the `first` replica's version of each file its name, and the others theirs under `replicas`.

        A file that replicas have gone on to append to stays as it is.

        Call it when no replica runs here. It yields the new names. `comes_back` says which working files do.
        """
        with self._turn:
            for record_path in sorted(self.versions.glob("*.json")):
                with suppress(ValueError, KeyError, TypeError, AttributeError):  # its writer was killed meanwhile
                    record = json.loads(record_path.read_bytes())
                    kept = {replica: Path(place) for replica, place in record["kept"].items()}
                    winner = None if record["is_joint"] else first
                    yield from self._settle_file(Path(record["path"]), record["writer"], kept, winner, comes_back)
                record_path.unlink()

    def leave(self, replica: str) -> None:
        """Note that a replica has saved its outputs.

        The last one closes before it reports its end, so that nothing vanishes from a finished job's `out`.
        """
        with self._turn:
            self._users.discard(replica)
            if not self._users:
                self.close()

    def close(self) -> None:
        """Delete the versions, which have been saved."""
        self.mirror = None
        files.remove_tree(self._folder, ignore_errors=True)

    def _settle_file(
        self, path: Path, writer: str, kept: dict[str, Path], first: str | None, comes_back: Callable[[str], bool]
    ) -> Iterator[str]:
        kept = {replica: version for replica, version in kept.items() if self._is_ours(version)}
        name = self._name_of(path) if kept and self._is_ours(path) else None
        for replica, version in kept.items():
            if not (name and version.stat().st_size) or filecmp.cmp(version, path, shallow=False):
                version.unlink()
                continue
            owner = writer if replica == first else replica
            aside = stored_files.aside_name(name, owner)
            if not files.stays_inside(aside) or (name.startswith(f"{WORK}/") and not comes_back(name)):
                version.unlink()
                yield f"{owner}'s {name}, which is left out as that file is"
                continue
            target = self._folder / "outputs" / aside
            target.parent.mkdir(parents=True, exist_ok=True)
            if replica == first:
                shutil.move(path, target)
            shutil.move(version, path if replica == first else target)
            self.mirror = self.mirror or Mirror(self._folder / "outputs", self._folder / "staging", [REPLICAS_FOLDER])
            yield aside

    def _is_ours(self, path: Path) -> bool:
        """The records are the job's to write, and a job in a container must not get at other files through them."""
        is_inside = any(map(path.is_relative_to, (self.versions, self._out / MODEL_FOLDER, self._top)))
        return is_inside and path.resolve() == path and path.is_file()

    def _name_of(self, path: Path) -> str | None:
        if path.is_relative_to(self._out / MODEL_FOLDER):
            return path.relative_to(self._out).as_posix()
        name = working_names.name_of(os.path.relpath(path, self._start))
        return None if any(map(is_credential_file, name.split("/"))) else f"{WORK}/{name}"
