"""Ending a simulated run whose own process cannot: it was killed, or it left on the spot at a signal or a timeout."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core import files, linux
from covey.core.errors import CoveyError
from covey.core.supervisor import describe_exit
from covey.core.terminal import say

if TYPE_CHECKING:
    from covey.federated.folder import RunFolder


class RunWatch:
    """Shared between the process that runs the app, which says what it does, and that process's keeper.

    Make it before the two part.
    """

    def __init__(self) -> None:
        self._notes = linux.memory_file("run")
        self._folder: RunFolder | None = None

    @contextmanager
    def watching(self, folder: "RunFolder") -> Iterator[None]:
        """For as long as this process has claimed that folder. If it gets out of here, it has ended the run itself."""
        self._folder = folder
        self._note(out=str(folder.path))
        try:
            yield
        finally:
            self._note(out=None)

    def farewell(self, state: str) -> str:
        """The last line of a run that stops now."""
        return f"{state}; {self._folder.resume_advice()}" if self._folder else state

    def leave(self, state: str, reason: str) -> None:
        """This process is about to leave on the spot. Safe in a signal handler, and from any thread."""
        self._note(state=state, reason=reason)

    def end_run(self, status: int | None) -> None:
        """In the keeper, once no process of the run is left. `status` is None if it was told to stop."""
        known: dict[str, str | None] = {"out": None, "state": "interrupted", "reason": None}
        if status is not None:
            known |= {"state": "failed", "reason": f"the server function's process {describe_exit(status)}"}
        for line in os.pread(self._notes, os.fstat(self._notes).st_size, 0).splitlines():
            known |= json.loads(line)
        if not (out := known["out"]):
            return
        from covey.federated import ending

        try:
            ending.end_stopped_run(Path(out), str(known["state"]), known["reason"])
        except files.InUse:  # it has been resumed already
            pass
        except CoveyError as error:
            say(f"{ending.NOT_ENDED}: {error}")

    def _note(self, **facts: str | None) -> None:
        os.write(self._notes, f"{json.dumps(facts)}\n".encode())
