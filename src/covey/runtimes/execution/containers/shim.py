"""The process that stands in for a container.

    keeper ── shim ── the engine's client ··· init ── the program

A bare `run` would not do: stopped early, it loses the signal or leaves a
container half made, and its status does not tell the engine's failure from the program's.
"""

import os
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from covey.core.process.keeper import USER_SIGNALS
from covey.core.process.supervisor import as_exit_code
from covey.runtimes.execution.containers.commands import SECRET, common_options, entries, mount_option, removal
from covey.runtimes.execution.containers.workdir import Workdir
from covey.runtimes.execution.replica_context import Mount
from covey.runtimes.execution.tools import cause_in

_POLL_SECONDS = 0.05


def _call(*argv: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Only for `main`, whose keeper holds all that it starts."""
    return subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace", check=False)


def _run(program: str, name: str, refusal: str, grace: str, working: str, *creation: str) -> int:
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    to_pass_on: list[int] = []
    for number in USER_SIGNALS:
        signal.signal(number, lambda number, _: to_pass_on.append(number))
    secrets = {key.removeprefix(SECRET): os.environ.pop(key) for key in list(os.environ) if key.startswith(SECRET)}
    created = _call(program, "create", "--stop-timeout=0", *creation, env={**os.environ, **secrets})
    print(created.stderr, end="", file=sys.stderr, flush=True)
    if created.returncode:
        os.write(int(refusal), cause_in(created.stderr, created.returncode).encode())
        return created.returncode
    try:
        workdir = Workdir(program, name, Path(working)) if working else None
        if workdir:
            workdir.copy_in()
    except OSError as error:
        os.write(int(refusal), str(error).encode())
        return 1
    if stopped:
        return 128 + signal.SIGTERM
    client = subprocess.Popen([program, "start", "--attach", name])
    deadline = None
    while client.poll() is None:
        if to_pass_on:
            _call(program, "kill", f"--signal={to_pass_on.pop(0)}", name)
        if stopped and deadline is None:
            if not _call(program, "kill", "--signal=TERM", name).returncode:  # refused until it has started
                deadline = time.monotonic() + float(grace)
        elif deadline is not None and time.monotonic() >= deadline:
            _call(program, "kill", name)
        with suppress(subprocess.TimeoutExpired):
            client.wait(_POLL_SECONDS)
    if client.returncode and deadline is None:
        state = _call(program, "container", "inspect", "--format={{.State.StartedAt}}\n{{.State.Error}}", name).stdout
        if state.startswith("0001-"):  # Go's zero time
            os.write(int(refusal), (state.partition("\n")[2].strip() or "the replica's log says why").encode())
    try:
        if workdir:
            workdir.copy_out()
    except (OSError, tarfile.TarError) as error:
        print(f"covey: could not fetch the files of the container's working directory: {error}", file=sys.stderr)
        return as_exit_code(client.returncode) or 1  # its model may be among them
    return as_exit_code(client.returncode)


def _remove(program: str, name: str, image: str, owner: str, user: str, *writable: str) -> int:
    _call(*removal(program, name))
    if os.geteuid() and any(found.st_uid != os.geteuid() for _, found in entries(writable)):
        # Only root in a container may give the node what another user has written. Other replicas may still need it.
        mounts = [Mount(Path(source), f"/covey-mounts/{number}", True) for number, source in enumerate(writable)]
        script = 'chmod -R g+rwX,ug-s /covey-mounts; chown -Rh "$0" /covey-mounts'
        options = [*common_options(name, owner), "--rm", "--network=none", "--user=0:0", "--entrypoint=sh"]
        _call(program, "run", *options, *map(mount_option, mounts), "--", image, "-c", script, user)
    return 0


def main() -> None:
    """Do one step: `run` creates a container and sees it to its end, and `remove` clears up after it."""
    program, name, step, *arguments = sys.argv[2:]
    sys.exit(_run(program, name, *arguments) if step == "run" else _remove(program, name, *arguments))
