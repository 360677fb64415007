"""Running Flower's apps, unchanged, on Covey's fleets. No other package imports `flwr`.

Start at `adapter`, which makes the Covey app, and `serving`, which runs its ServerApp. Messages go from the `grid`
through the `post` to the `courier`. `screening`, `failures` and `waiting` tell when something is wrong, and
`undefined` mends a metric that is NaN. `model`, `digests`, `rounds` and `starts` keep what the app has reached, some
of which only `strategies` can see.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.federated.app import App


def adapt(folder: Path) -> "App":
    """The Covey app that runs the Flower app in a folder. Stored bundles call this by name."""
    # Flower reads these as it is imported.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from covey.flower.project import Project, check_installed

    check_installed()
    from covey.flower.adapter import app_for

    return app_for(Project.read(folder))
