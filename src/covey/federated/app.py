"""An app: its tasks, and the server function that calls them."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.federated.definition import AppDefinition
from covey.federated.sites import roster_of

if TYPE_CHECKING:
    from covey.federated.lifecycle.runner import Outcome

logger = logging.getLogger("covey")


class App(AppDefinition):
    """A federated app: tasks that run on clients, and one server function that calls them.

    Args:
        include: Files, folders and patterns in the app's folder that go to the coordinator and to every node, beside
            the code and its configuration. Spell the list out, since it is read without running the app.
    """

    def run(
        self,
        *,
        clients: int | Sequence[str] | Mapping[str, Mapping[str, Any]],
        workers: int | None = None,
        threads: int = 1,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        force: bool = False,
        settings: Mapping[str, Any] | None = None,
        clock: Mapping[str, float] | None = None,
    ) -> "Outcome":
        """Simulate the app on this machine, as `covey run` does, and return its `model` and `metrics`.

        Args:
            clients: A count, a list of names, or each name with its `client.config`.
            workers: Worker processes; one for each core by default. With 0, tasks run in this process.
            threads: Threads for each task.
            seed: Decides cohorts and generators.
            out: The run's folder. Without one, nothing is kept.
            resume: Go on from the last round committed in `out`.
            force: Resume although the code or the settings have changed.
            settings: Arguments for the server function.
            clock: Run in virtual time, with these `seconds`, `spread` and `dropout`.
        """
        from covey.federated.fleets.local.simulate import Simulation  # which a worker never needs

        if os.environ.get("COVEY_SERVER"):
            logger.warning(
                "app.run() simulates its clients on this machine, although COVEY_SERVER is set. "
                "To run on that coordinator's nodes, use `covey run` on the app's file"
            )
        folder = None if out is None else Path(out)
        roster = roster_of(clients)
        return Simulation(roster, workers, threads, seed, folder, resume, force, settings or {}, clock).run(self)
