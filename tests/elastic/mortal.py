"""For scripts under `covey launch`, which import this as `mortal`: dying once at each point, and reporting."""

import json
import os
import signal
from pathlib import Path

SOURCE = Path(__file__).read_text()


def die_once(*point):
    """Kill the last rank, unless it has died at this point before, or the folder `deaths` is not there."""
    mark = Path("deaths", "-".join(map(str, point)))
    is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
    if is_last and mark.parent.exists() and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def stop_job():
    """Send SIGTERM to the launcher of `launch_and_stop` and to this worker, as Slurm would."""
    os.kill(int(Path("launcher.pid").read_text()), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)


def report(**values):
    Path(f"report-{os.environ['RANK']}.json").write_text(json.dumps(values))


def launch(covey, source, *flags, workers=1, dies=True, **options):
    """Run a script. Return each rank's report, and what the launcher has said."""
    covey.write("mortal.py", SOURCE)
    if dies:
        (covey.folder / "deaths").mkdir(exist_ok=True)
    script = covey.write("script.py", source)
    done = covey("launch", f"--nproc-per-node={workers}", f"--max-restarts={20 * dies}", *flags, script, **options)
    paths = sorted(covey.folder.glob("report-*.json"))
    reports = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return reports, done.stderr


def launch_and_stop(covey, source, *flags):
    """Run a script on one worker until it calls `stop_job`. Return what the launcher has said."""
    covey.write("mortal.py", SOURCE)
    (covey.folder / "deaths").mkdir()
    launcher = covey.start("launch", "--max-restarts=2", *flags, covey.write("script.py", source))
    covey.write("launcher.pid", str(launcher.pid))
    _, said = launcher.communicate(timeout=150)
    assert launcher.returncode == 128 + signal.SIGTERM, said
    return said
