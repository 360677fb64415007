"""The coordinator's folder."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from covey.core.errors import Damaged
from covey.core.storage import files, logfile, private_files
from covey.core.storage.blobs import BlobStore
from covey.protocol.job_files import working_names
from covey.protocol.states import JOURNAL

_DRAFT = re.compile(r"/\.[^/]*\.draft$")
# All that Covey puts in a federated job's folder. The rest is what the server function has written above its own.
_OURS = ("app", "blobs", "files", "log", "resumed", "run", "secrets.json")
CONTENTS = private_files.FolderContents(
    folders=("environments", "inbox", "jobs", "runtimes"),
    made_private=("address", "admin.token", "covey.db*", "external-database", "nodes", "tls"),
)


@dataclass(frozen=True)
class CoordinatorJobFolder:
    """The paths in one job's folder, `jobs/ID`."""

    path: Path

    @property
    def blobs(self) -> BlobStore:
        """The job's code, arguments and results. Each job has its own store, so none can delete or read another's."""
        return BlobStore(self.path / "blobs")

    @property
    def app(self) -> Path:
        """Where a federated job's code is unpacked."""
        return self.path / "app"

    @property
    def run(self) -> Path:
        """A federated job's run folder, in which its server function starts."""
        return self.path / "run"

    @property
    def log(self) -> Path:
        """The whole job's log."""
        return self.path / "log"

    def append_log(self, node: str, text: str) -> None:
        """Add lines to the job's log, each marked with the name of its source."""
        lines = "".join(f"[{node}] {line}\n" for line in text.splitlines())
        logfile.at(self.log).append(lines.encode(errors="replace"))

    def log_of(self, replica: str) -> Path:
        """One replica's log."""
        return self.path / "logs" / replica

    def log_of_rank(self, rank: int) -> Path:
        """The output of one rank of an elastic job, on whichever nodes it has run."""
        return self.path / "logs" / f"rank-{rank}"

    @property
    def secrets(self) -> Path:
        """The file of the job's secrets, which is deleted when the job ends."""
        return self.path / "secrets.json"

    @property
    def files(self) -> Path:
        """The index and the blobs of the job's outputs: see `Archive`."""
        return self.path / "files"

    def write_secrets(self, secrets: Mapping[str, str]) -> None:
        """Keep a job's secrets in a file that only the coordinator's user can read, with a checksum."""
        self.path.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.secrets) as draft:
            draft.unlink(missing_ok=True)
            draft.touch(0o600)
            draft.write_bytes(b"".join(files.with_checksum([json.dumps(secrets).encode()])))

    def read_secrets(self, names: Collection[str]) -> dict[str, str]:
        """The values of the job's secrets, which have these names. Raises `Damaged` if the file is."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError, Damaged):
            stored = self.secrets.read_bytes() if names else b"{}"
            secrets = json.loads(bytes(files.verified(stored, self.secrets, may_lack=True)))
            return {name: secrets[name] for name in names}
        raise Damaged("the coordinator's file of the job's secrets, secrets.json, is damaged; submit the job again")

    def beside_run(self) -> list[Path]:
        """The files and folders that the server function has made with a path such as `../save`."""
        return [path for path in self.path.glob("[!.]*") if path.name not in _OURS] if self.run.is_dir() else []

    def outputs(self) -> dict[str, Path]:
        """The files in the run's folder and beside it, at any depth, by their names as outputs."""
        paths = self.beside_run()
        for top in [self.run, *filter(self._may_hold_outputs, paths)]:
            for parent, folders, names in os.walk(top):
                folders[:] = [name for name in folders if self._may_hold_outputs(Path(parent, name))]
                paths += [Path(parent, name) for name in names]
        named = sorted(working_names.name_of(os.path.relpath(path, self.run)) for path in paths)
        return {name: path for name in named if (path := self.output(name))}

    def output(self, name: str) -> Path | None:
        """The run's output of this name, if it has one. Links, drafts and the journal stay here."""
        if name.startswith(".") or not files.stays_inside(name) or _DRAFT.search(name):
            return None
        top, parts = self.run, working_names.path_of(name).split("/")
        if parts[0] == "..":
            top, parts = self.path, parts[1:]
            if not parts or parts[0].startswith(".") or parts[0] in _OURS:
                return None
        path = top.joinpath(*parts)
        is_shown = all(self._may_hold_outputs(top / folder) for folder in PurePath(*parts).parents[:-1])
        return path if is_shown and path.is_file() and not path.is_symlink() else None

    def _may_hold_outputs(self, path: Path) -> bool:
        """A journal holds the run's state, its secret and its clients' results, wherever it lies."""
        is_journal = path == self.run / JOURNAL or (path / "journal.db").exists()
        is_hidden = path.name == "__pycache__" or (path.name.startswith(".") and path.parent == self.run)
        return not (is_journal or is_hidden or path.is_symlink())

    def tidy(self) -> None:
        """Delete what only a running job needs."""
        self.secrets.unlink(missing_ok=True)
        for folder in (self.blobs.folder, self.app):
            files.remove_tree(folder, ignore_errors=True)


@dataclass(frozen=True)
class CoordinatorFolder:
    """The paths in the folder that `covey server --dir` names."""

    path: Path

    @property
    def admin_token(self) -> Path:
        """The file with the first admin's token."""
        return self.path / "admin.token"

    @property
    def address(self) -> Path:
        """The file with the URL that the coordinator listens on."""
        return self.path / "address"

    @property
    def sqlite_url(self) -> str:
        """The database that is used without `--database`."""
        return f"sqlite:///{self.path / 'covey.db'}"

    @property
    def inbox(self) -> Path:
        """Where uploads wait."""
        return self.path / "inbox"

    @property
    def environments(self) -> Path:
        """The environments that have been built for server functions."""
        return self.path / "environments"

    @property
    def runtimes(self) -> Path:
        """The ledgers of the team's runtimes."""
        return self.path / "runtimes"

    def job(self, id: str) -> CoordinatorJobFolder:
        """One job's folder."""
        return CoordinatorJobFolder(self.path / "jobs" / id)

    def untidy_jobs(self) -> set[str]:
        """The ids of the jobs whose folders still hold what only a running job needs."""
        return {path.parent.name for name in ("blobs", "secrets.json") for path in self.path.glob(f"jobs/*/{name}")}
