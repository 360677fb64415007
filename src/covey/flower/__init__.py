"""Runs Flower apps, unchanged, on Covey's fleets. No other package imports `flwr`.

Start with `adapter.py`, which makes the Covey app, and `serving.py`, which runs its ServerApp. The ServerApp sends
through `grid.py` into the queue in `messages/`, and `dispatcher.py` takes the messages from there to the clients.
`watching/` saves the model and the metrics, and notices failures. `project.py` reads the app's pyproject.toml. On a
coordinator, `starts.py` and `digests.py` keep the app's files across restarts and check them.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.federated.app import App


def adapt(folder: Path) -> "App":
    """Return the Covey app that runs the Flower app in a folder. Stored bundles call this by name."""
    # Flower reads these as it is imported.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from covey.flower.project import FlowerProject, check_installed

    check_installed()
    from covey.flower.adapter import app_for

    return app_for(FlowerProject.read(folder))
