"""The client that submits jobs. Its public part is custom jobs: a script, a package or a container.

    job = ScriptJob("train.py", requirements=["scikit-learn"]).submit(args=["--epochs", "3"], timeout="2h")
    job.wait()

Start at `submitting.py`, which queues and follows a job of any kind. `kinds/` builds each kind's spec, `handle.py` has
`Job`, `connection.py` reaches the coordinator, and `tracking/` copies metrics to TensorBoard and MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.jobs.handle import Job, JobFailed
    from covey.jobs.kinds.custom import ContainerJob, PackageJob, ScriptJob

__all__ = ["ContainerJob", "Job", "JobFailed", "PackageJob", "ScriptJob"]


def __getattr__(name: str) -> Any:
    """Import a class when it is first used. `covey --help` and simulations use this package too, without pydantic."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "handle" if name in ("Job", "JobFailed") else "kinds.custom"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
