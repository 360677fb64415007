"""An image's container beside a pilot's, in one pod.

A pilot cannot start containers there. So that one is started with the pod, and runs a shell loop of ours, which starts
and signals the image's program as it is told through pipes. The image needs neither Python nor a shell.
"""

import os
import select
import shlex
import signal
import tarfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from covey.core.errors import CoveyError
from covey.core.process.supervisor import as_status
from covey.core.storage import files
from covey.protocol.states import CHECKPOINTS, MODEL_FOLDER
from covey.runtimes.execution.command_runner import CommandRunner, Stopped
from covey.runtimes.execution.containers.commands import share_with_group
from covey.runtimes.execution.containers.engine import Container, ContainerEngine
from covey.runtimes.execution.containers.pod_workdir import PodWorkdir
from covey.runtimes.execution.conventions.layout import FAILURE, move_output
from covey.runtimes.execution.own_copy import IMAGE_SOURCE

SHARED = Path("/covey")
OUT = SHARED / "out"
# A pod's mounts are fixed before any replica is known. Within the first two, links stand in for the rest.
FIXED_MOUNTS = {
    "/opt/ml/input": "ml/input",
    "/opt/ml/output": "ml/output",
    "/opt/ml/model": f"out/{MODEL_FOLDER}",
    "/opt/ml/checkpoints": f"out/{CHECKPOINTS}",
}
SOURCE = "source"  # mounted over a runtime's own Covey. It holds a link to the pilot's
_FOLDERS = " ".join([*FIXED_MOUNTS.values(), SOURCE])
_SETUP = f"cp /bin/busybox . && mkfifo -m 666 orders signals news output && mkdir -p {_FOLDERS}"
# As process 1 it ignores SIGTERM, and is spared by `kill -1`. It ends when the pilot's ends of the pipes close.
_LOOP = f"""
exec 3<{SHARED}/orders 4>{SHARED}/news
while read -r _ <&3; do
  (while read -r name pid; do kill -s $name $pid; done <{SHARED}/signals; kill -s KILL -1) 2>/dev/null &
  {SHARED}/busybox sh {SHARED}/start >{SHARED}/output 2>&1 </dev/null 3<&- 4>&-
  status=$?
  kill -s KILL -1 2>/dev/null
  {SHARED}/busybox chmod -Rf g+rwX {OUT} {SHARED}/node/work {SHARED}/ml/output
  echo $status >&4
done
"""
SETUP = ["/bin/busybox", "sh", "-c", f"cd {SHARED} && {_SETUP}"]
COMMAND = [f"{SHARED}/busybox", "sh", "-c", _LOOP]

_LOOK_SECONDS = 0.05


class PodContainer(ContainerEngine):
    """Runs programs in the pod's other container, which Kubernetes has started from the job's image."""

    serves_one_job = True

    def __init__(self) -> None:
        super().__init__("kubernetes", "")
        modes = {"orders": os.O_RDWR, "signals": os.O_RDWR, "output": os.O_RDWR, "news": os.O_RDONLY}
        self._pipes = {name: os.open(SHARED / name, mode | os.O_NONBLOCK) for name, mode in modes.items()}
        self._workdir: PodWorkdir | None = None

    def fetch(self, image: str, runner: CommandRunner, output: int) -> None:
        """Wait for the container to start.

        The kubelet pulls the image. If it cannot, or the container has died, the coordinator sees that and ends the
        pod.
        """
        while not self._is_listening():
            runner.check(wait=_LOOK_SECONDS)

    def run(
        self,
        container: Container,
        runner: CommandRunner,
        secrets: Mapping[str, str],
        output: int | None,
        watch: Callable[[int], None] | None = None,
    ) -> int:
        runner.check()
        if container.working_files:
            self._workdir = self._workdir or PodWorkdir(SHARED, partial(self._run_script, output=output))
            self._workdir.copy_in(container.working_files)
        self._lay_out(container, secrets)
        deadline, runner.on_signal = None, self._signal

        def stop_if_asked() -> None:
            nonlocal deadline
            try:
                runner.check()
            except Stopped:
                runner.cut_short = True
                deadline = self._terminate(deadline, container.grace)

        status = self._start(output, stop_if_asked)
        runner.on_signal = None
        for source, target, _ in container.mounts:
            if target == "/opt/ml/output":
                move_output(SHARED / "ml/output", source, source)
        try:
            if self._workdir and container.working_files and self._is_listening():
                self._workdir.copy_out(container.working_files)
        except (CoveyError, OSError, tarfile.TarError) as error:
            os.write(output or 2, f"covey: {error}\n".encode())
            return status or 1  # its model may be among the files
        return status

    def sweep(self, owner: str) -> None:
        """Do nothing: a pod is never used again."""

    def _run_script(self, script: str, output: int | None) -> int:
        (SHARED / "start").write_text(f"{script}\n", "utf-8")
        return self._start(output, lambda: None)

    def _start(self, output: int | None, meanwhile: Callable[[], None]) -> int:
        """Have the script in the file `start` run, and return its exit status."""
        for stale in ("signals", "news"):
            self._read(stale)
        os.write(self._pipes["orders"], b"\n")
        said = None
        while said is None:
            select.select([self._pipes["news"], self._pipes["output"]], [], [], _LOOK_SECONDS)
            said = self._read("news")
            while piece := self._read("output"):
                os.write(output or 2, piece)
            meanwhile()
        return as_status(int(said)) if said else -signal.SIGKILL  # nothing, if the whole container has been killed

    def _is_listening(self) -> bool:
        return self._read("news") != b""  # with no writer, a pipe is at its end

    def _read(self, pipe: str) -> bytes | None:
        with suppress(BlockingIOError):
            return os.read(self._pipes[pipe], 1 << 16)
        return None

    def _signal(self, number: int) -> bool:
        """Signal the program. Return False if it has yet to start."""
        pid = (SHARED / "pid").read_text().strip()
        if pid:
            os.write(self._pipes["signals"], f"{signal.Signals(number).name.removeprefix('SIG')} {int(pid)}\n".encode())
        return bool(pid)

    def _terminate(self, deadline: float | None, grace: float) -> float | None:
        """Send SIGTERM once the program has started, and SIGKILL after `grace`. Return the time for the latter."""
        if deadline is None and self._signal(signal.SIGTERM):
            return time.monotonic() + grace
        if deadline is not None and time.monotonic() > deadline:
            os.write(self._pipes["signals"], b"KILL -1\n")
        return deadline

    def _lay_out(self, container: Container, secrets: Mapping[str, str]) -> None:
        files.empty_each(SHARED / "ml")
        for source, target, _ in container.mounts:
            if target == "/opt/ml/output":
                source, target = source / FAILURE, f"{target}/{FAILURE}"
            if target.startswith("/opt/ml/") and target not in FIXED_MOUNTS:
                link = SHARED / target.removeprefix("/opt/")
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(source)
            if target == str(IMAGE_SOURCE):
                link = SHARED / SOURCE / "covey"
                link.unlink(missing_ok=True)
                link.symlink_to(source / "covey")
        variables = {**container.variables, **{name: secrets[name] for name in container.secrets}}
        hosts = "".join(f"{address} {name}\n" for name, address in container.hosts.items())
        lines = [f"echo $$ >{SHARED}/pid", f"printf %s {shlex.quote(hosts)} 2>/dev/null >>/etc/hosts"]
        lines += [f"cd {shlex.quote(str(container.directory))} || exit"] * bool(container.directory)
        # Not as arguments of env, where others could see the secrets. A shell cannot set SageMaker's odder names.
        lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items() if name.isidentifier()]
        odd = [f"{name}={value}" for name, value in variables.items() if not name.isidentifier()]
        lines.append(f"exec {SHARED}/busybox env {shlex.join([*odd, *container.command, *container.arguments])}")
        (SHARED / "start").write_text("\n".join(lines) + "\n", "utf-8")
        (SHARED / "pid").write_text("")
        writable = [mount.source for mount in container.mounts if mount.writable]
        share_with_group([str(path) for path in (*writable, SHARED / "pid", SHARED / "ml")])
