"""Taking the workers' output to their files, to the console and, on a node, to each rank's own log.

A stream that needs none of that is left as it is, so that its worker still finds a terminal. The others are pipes,
which one thread reads, since a slow disk or console must not hold the launcher up.
"""

import asyncio
import codecs
import fcntl
import os
import select
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from string import Template

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.secrets.redaction import Redactor
from covey.core.storage import logfile
from covey.elastic.channel import Channel
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.launcher.workers import secret_variables
from covey.elastic.messages.peers import StartWorkers
from covey.elastic.messages.workers import RedirectOutput
from covey.protocol import rank_output
from covey.protocol.rank_output import STDERR, STDOUT, StreamRoute

_FILES = {STDOUT: "stdout.log", STDERR: "stderr.log"}
_AS_IT_IS = StreamRoute(is_filed=False, is_shown=True)
_PREFIX_VARIABLE, _PREFIX = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[${role_name}${local_rank}]:"
_PIPE_BYTES = 256 << 10
_HALF_LINE_SECONDS = 0.2  # for the rest of a line, so that the ranks' lines do not run into each other


class OutputPipe:
    """A pipe that a worker writes to, and where its text goes, with the secrets masked."""

    def __init__(self, redactor: Redactor, file: Path | None, prefix: str, show: Callable[[str], None] | None) -> None:
        self.outlet, self.inlet = os.pipe()
        os.set_blocking(self.outlet, False)
        with suppress(OSError):
            fcntl.fcntl(self.inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.file, self._redactor, self._prefix, self._show = file, redactor, prefix, show
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.half_line, self._held_since = "", 0.0
        self._is_in_line = False

    def pass_on(self, *, is_last: bool = False) -> None:
        """Pass on what the worker has written, less the start of a line that it may be about to end."""
        data = b""
        with suppress(BlockingIOError):
            data = os.read(self.outlet, _PIPE_BYTES)
        text = self._redactor.piece(self._decoder.decode(data, is_last), last=is_last)
        if text and self.file:
            logfile.at(self.file).append(_encoded(text))
        if "\n" in text or not self.half_line:
            self._held_since = time.monotonic()
        text = self.half_line + text
        is_overdue = is_last or time.monotonic() - self._held_since >= _HALF_LINE_SECONDS
        end = len(text) if is_overdue else text.rfind("\n") + 1
        text, self.half_line = text[:end], text[end:]
        if text and self._show:
            body = text[:-1].replace("\n", f"\n{self._prefix}") + text[-1]
            self._show(body if self._is_in_line else self._prefix + body)
            self._is_in_line = not text.endswith("\n")


class OutputRelay:
    """Reads the pipes of one start of the workers. `streams` has those of each local rank, by their descriptors."""

    def __init__(self, streams: list[dict[int, OutputPipe]]) -> None:
        self._streams = streams
        self._pipes = list(dict.fromkeys(pipe for pipes in streams for pipe in pipes.values()))
        self._thread = threading.Thread(target=self._relay, name="covey-output", daemon=True)
        if self._pipes:
            self._closing = os.eventfd(0)
            self._thread.start()

    def connect(self, local_rank: int, channel: Channel) -> None:
        """Give a fork its pipes, before it becomes a worker."""
        pipes = self._streams[local_rank]
        if pipes:
            files = [*(pipe.inlet for pipe in pipes.values()), *{pipe.outlet for pipe in pipes.values()}]
            channel.send(RedirectOutput(list(pipes)), files)

    async def close(self) -> None:
        """Pass on the last of the output. Call it once, when the workers are gone."""
        if self._pipes:
            os.eventfd_write(self._closing, 1)
            await asyncio.to_thread(self._thread.join)
            for fd in (self._closing, *(fd for pipe in self._pipes for fd in (pipe.inlet, pipe.outlet))):
                os.close(fd)

    def _relay(self) -> None:
        self._make_files()
        poller = select.poll()
        for fd in (self._closing, *(pipe.outlet for pipe in self._pipes)):
            poller.register(fd, select.POLLIN)
        is_last = False
        while not is_last:
            is_waiting = any(pipe.half_line for pipe in self._pipes)
            readable = dict(poller.poll(1000 * _HALF_LINE_SECONDS if is_waiting else None))
            is_last = self._closing in readable
            for pipe in self._pipes:
                if is_last or pipe.half_line or pipe.outlet in readable:
                    pipe.pass_on(is_last=is_last)

    def _make_files(self) -> None:
        for file in (pipe.file for pipe in self._pipes if pipe.file):
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
            except OSError as error:
                say(f"covey: cannot write to {file}: {error.strerror}")


class WorkerOutput:
    """Decides where each worker's output goes. Its files are laid out as torchrun's are."""

    def __init__(self, settings: LauncherSettings, workers: int) -> None:
        options, self._settings = settings.options, settings
        flags = (options.redirects, options.tee, options.local_ranks_filter)
        flags = ("0", "0", "") if options.log_dir == os.devnull else flags
        self._routes = [{one: rank_output.route(one, local, *flags) for one in _FILES} for local in range(workers)]
        self._secrets = secret_variables.all_secrets(settings.args)
        has_files = any(route.is_filed for routes in self._routes for route in routes.values())
        # A node's temporary folder is of no use to anyone, and the coordinator has each rank's log.
        self._folder = self._make_folder() if has_files and (options.log_dir or not settings.names_ranks) else None

    def relay_for(self, start: StartWorkers) -> OutputRelay:
        """Make the pipes for one start of the workers, and begin to read them."""
        return OutputRelay([{} if start.is_probe else self._pipes(start, local) for local in range(len(self._routes))])

    def _pipes(self, start: StartWorkers, local_rank: int) -> dict[int, OutputPipe]:
        routes, names_ranks = self._routes[local_rank], self._settings.names_ranks
        if names_ranks and not self._folder and routes[STDOUT] == routes[STDERR]:  # one pipe keeps them in order
            return dict.fromkeys(routes, self._pipe(start, local_rank, STDERR))
        return {one: self._pipe(start, local_rank, one) for one in routes if names_ranks or routes[one] != _AS_IT_IS}

    def _pipe(self, start: StartWorkers, local_rank: int, stream: int) -> OutputPipe:
        def show(text: str) -> None:
            if self._settings.names_ranks:  # all on one stream, since a container's engine mixes the two anywhere
                _write(STDERR, rank_output.as_records(text, rank, is_shown=route.is_shown))
            else:
                _write(stream, text)

        route, rank, file, prefix = self._routes[local_rank][stream], start.first_rank + local_rank, None, ""
        if route.is_filed and self._folder:
            file = self._folder / f"attempt_{start.attempt}" / str(local_rank) / _FILES[stream]
        if route.is_filed and route.is_shown:
            prefix = Template(os.environ.get(_PREFIX_VARIABLE) or _PREFIX).safe_substitute(
                role_name=self._settings.options.role, rank=rank, local_rank=local_rank, hostname=socket.gethostname()
            )
        is_wanted = route.is_shown or self._settings.names_ranks
        return OutputPipe(Redactor(self._secrets), file, prefix, show if is_wanted else None)

    def _make_folder(self) -> Path:
        options = self._settings.options
        run_id = (options.run_id or self._settings.job).replace("/", "-")
        try:
            parent = Path(options.log_dir or tempfile.mkdtemp(prefix="torchelastic_"))
            parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{run_id}_", dir=parent))
        except OSError as error:
            raise UsageError(f"--log-dir: cannot make a folder at {error.filename}: {error.strerror}") from None
        say(f"covey: the workers' logs are in {folder}")
        return folder.absolute()


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _write(fd: int, text: str) -> None:
    data = _encoded(text)
    with suppress(OSError):  # a console that has gone is no reason to stop training
        while data:
            select.select([], [fd], [])  # another program may have made it non-blocking
            data = data[os.write(fd, data) :]
