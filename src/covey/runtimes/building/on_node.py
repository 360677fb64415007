"""A build as a custom job: the request goes to the node as a file, and the build's record comes back as an output."""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from covey.core.errors import CoveyError
from covey.protocol.runtimes import Build
from covey.protocol.states import MODEL_FOLDER, Check
from covey.runtimes.building.build import BuildRequest, build
from covey.runtimes.runtime_job import Runner, RuntimeJob

_REQUEST, _RECORD = "order.json", "build.json"


def build_as_job(request: BuildRequest, runner: Runner) -> Build:
    """Have a node do the build. Each runtime is a concurrency group, in which a newer build cancels an older one."""
    recipe, group = request.recipe, f"runtime-{request.recipe.name}"
    bare = recipe.model_copy(update={"trainer": None, "checks": [Check.SANITY]})  # a node has none of our files
    with tempfile.TemporaryDirectory(prefix="covey-") as scratch:
        folder = Path(scratch, "code")
        folder.mkdir()
        (folder / _REQUEST).write_bytes(TypeAdapter(BuildRequest).dump_json(replace(request, recipe=bare)))
        entry = folder / "build.py"
        entry.write_text(f"from {__name__} import main\n\nmain()\n")
        scheduling = {"group": group, "cancel_in_progress": True}
        runtime_job = RuntimeJob(f"build {recipe.name}", entry, {"needs_engine": True}, scheduling, is_followed=True)
        trouble = runner(runtime_job, Path(scratch, "out")).trouble
        if trouble:
            raise CoveyError(trouble)
        built = Build.model_validate_json(Path(scratch, "out", MODEL_FOLDER, _RECORD).read_bytes())
    return built.model_copy(update={"checks": recipe.required})


def main() -> None:
    """The job's program, which runs on the node."""
    try:
        built = build(TypeAdapter(BuildRequest).validate_json(Path(_REQUEST).read_bytes()))
    except CoveyError as error:
        sys.exit(str(error))
    Path(os.environ["AIP_MODEL_DIR"], _RECORD).write_text(built.model_dump_json())
