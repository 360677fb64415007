"""The files of a run's folder that go to a Ray worker with a batch, and those that come back."""

import os
from collections import defaultdict
from pathlib import Path

from covey.core.storage import files
from covey.engines.ray.worker import JOURNAL, OUTS, SPOOL, Files, read
from covey.federated.fleets.local.batch import ClientBatch
from covey.federated.fleets.local.store import ClientStore
from covey.federated.journal.database import CLIENTS, SECRET, VAULTS
from covey.federated.journal.run_folder import RunFolder, make_client_out, writing
from covey.federated.transforms.called_client import out_folder


class ClientFiles:
    """Moves clients' states, vaults and outputs between the run's folder and Ray workers, for one exchange."""

    def __init__(self, folder: RunFolder, spool: Path) -> None:
        self._root, self._spool, self._states = folder.path, spool, ClientStore(folder.journal.folder)
        self._vaults = defaultdict(list)
        for path in (self._root / JOURNAL / VAULTS).iterdir():
            self._vaults[path.name.partition("-")[0]].append(path)
        self._has_outs = folder.client_outs.exists()

    def pack(self, batch: ClientBatch) -> Files:
        """Read the files that a worker needs for this batch."""
        secret = self._root / JOURNAL / SECRET
        paths = [secret] if secret.exists() else []
        packed: dict[str, bytes] = {}
        for member in batch.members:
            paths += [*self._states.files_of(member.version), *self._vaults.get(str(member.client), ())]
            if self._has_outs:
                packed.update(read(self._root, self._root / OUTS / out_folder(member.name)))
        return packed | {str(path.relative_to(self._root)): path.read_bytes() for path in paths if path.exists()}

    def unpack(self, changes: Files) -> None:
        """Apply what a worker has changed to the run's folder, and put its updates in the spool."""
        with writing(self._root):
            for name, data in changes.items():
                top, _, rest = name.partition(os.sep)
                path = self._spool / rest if top == SPOOL else self._root / name
                if data is None:
                    path.unlink(missing_ok=True)
                    continue
                if top == OUTS:
                    make_client_out(self._root / OUTS / rest.partition(os.sep)[0])
                path.parent.mkdir(parents=True, exist_ok=True)
                if name.startswith(f"{JOURNAL}/{VAULTS}"):  # whole or not at all
                    draft = path.with_suffix(".draft")
                    files.write(draft, [data], durable=False)
                    draft.replace(path)
                else:
                    files.write(path, [data], durable=name.startswith(f"{JOURNAL}/{CLIENTS}"))
