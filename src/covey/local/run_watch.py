"""Ending a simulated run whose own process cannot: it was killed, or it left on the spot at a signal or a timeout."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core import linux
from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.core.process import supervisor
from covey.core.process.supervisor import describe_exit
from covey.core.storage import files

if TYPE_CHECKING:
    from covey.federated.journal.run_folder import RunFolder


class RunWatch:
    """Lets the keeper of a simulation record how the run has ended, when the app's own process cannot.

    The app's process notes what it does in a memory file, which the keeper reads afterwards. Make it before `confine`.
    """

    def __init__(self) -> None:
        self._notes = linux.memory_file("run")
        self._folder: RunFolder | None = None

    def confine(self) -> None:
        """Fork a keeper, which ends every process of the run and then the run itself, however this process dies."""
        if not _debugger_attached():  # it would lose us in the fork
            supervisor.confine(supervisor.GRACE_SECONDS, afterwards=self.end_run)

    @contextmanager
    def watching(self, folder: "RunFolder") -> Iterator[None]:
        """Note that this process has claimed the folder. If it gets out of the block, it has ended the run itself."""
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
        """Note why this process is about to exit on the spot. Safe in a signal handler, and from any thread."""
        self._note(state=state, reason=reason)

    def end_run(self, status: int | None) -> None:
        """End the run if it was left unfinished. Called in the keeper, once no process of the run is left.

        `status` is that of the app's process, or None if the keeper was told to stop.
        """
        known: dict[str, str | None] = {"out": None, "state": "interrupted", "reason": None}
        if status is not None:
            known |= {"state": "failed", "reason": f"the server function's process {describe_exit(status)}"}
        for line in os.pread(self._notes, os.fstat(self._notes).st_size, 0).splitlines():
            known |= json.loads(line)
        out = known["out"]
        if not out:
            return
        from covey.federated.lifecycle import ending

        try:
            ending.end_stopped_run(Path(out), str(known["state"]), known["reason"])
        except files.InUse:  # it has been resumed already
            pass
        except CoveyError as error:
            say(f"{ending.NOT_ENDED}: {error}")

    def _note(self, **facts: str | None) -> None:
        os.write(self._notes, f"{json.dumps(facts)}\n".encode())


def _debugger_attached() -> bool:
    monitoring = getattr(sys, "monitoring", None)
    watched = monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)
    return bool(watched or sys.gettrace() or "pdb" in sys.modules)
