"""Having a stopped federated run's last model and report written, by a process of its own."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack

from covey.coordinator.home import CoordinatorJobFolder
from covey.coordinator.scheduling.progress import FinalState
from covey.core import linux
from covey.core.process.supervisor import ProcessTree, python_command
from covey.protocol.devices.messages import Funnel
from covey.protocol.messages import ClientLeftOut

_MOST_SECONDS = 600.0


class TryAgain(Exception):
    """The run could not be ended yet: the disk was full, or the process was killed."""


def end_run(folder: CoordinatorJobFolder, verdict: FinalState, funnels: Sequence[Funnel]) -> list[ClientLeftOut] | None:
    """Write a stopped run's last model and report.

    Return the clients that the run has left out, or None if it could not be ended. The job's log then says why.
    """
    request = {
        "path": str(folder.run),
        "state": verdict.state,
        "reason": verdict.reason,
        "funnels": [funnel.model_dump(mode="json") for funnel in funnels],
        "overrule": True,
    }
    with ExitStack() as stack:
        try:
            log = stack.enter_context(folder.log.open("ab"))
            file = stack.enter_context(os.fdopen(linux.memory_file("ending"), "r+"))
            json.dump(request, file)
            file.seek(0)
            command = [*python_command("covey.federated.lifecycle.ending"), str(file.fileno())]
            with ProcessTree(command, pass_fds=[file.fileno()], output=log.fileno()) as tree:
                status = tree.poll(_MOST_SECONDS)
        except OSError as error:
            raise TryAgain from error
        if status is not None and (status < 0 or status == os.EX_TEMPFAIL):
            raise TryAgain
        file.seek(0)
        return [ClientLeftOut(**client) for client in json.load(file)] if status == 0 else None
