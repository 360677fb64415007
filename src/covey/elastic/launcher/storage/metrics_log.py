"""A launcher's copy of `metrics.jsonl`: one line for each step that the script has logged, in the order of the steps.

Every launcher has one, which is complete up to its latest snapshot. Whoever writes checkpoints writes this first.
"""

import asyncio
import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.core.console.terminal import say
from covey.core.storage import files
from covey.core.text.units import show_size
from covey.protocol.job_files import metrics_files
from covey.protocol.states import CHECKPOINTS, METRICS

MAX_BYTES = 256 << 20
_STEP = re.compile(rb'\{"step": (\d{1,18})[,}]')


class MetricsLog:
    """The lines in memory, and the files in `out` that show them. Those in `earlier`, another run's, are only read."""

    def __init__(self, out: Path, earlier: Path | None = None) -> None:
        self._out, self._folder, self._earlier = out, out / CHECKPOINTS, earlier
        self._text = bytearray()
        self._writer = os.urandom(4).hex()
        self._path: Path | None = None  # of the copy that we have written among the checkpoints
        self._loaded: Path | None = None
        self._changed_from: int | None = None  # the first byte that the file does not have as it is here
        self._is_full = False
        self._storing = asyncio.Lock()

    def text(self) -> bytes:
        """Return all the lines."""
        return bytes(self._text)

    def add(self, lines: bytes, *, overrides: bool = True) -> None:
        """Merge these lines into those of their steps. Values that are there stay, unless it `overrides`."""
        new = list(_rows(lines.splitlines()))
        if len(self._text) >= MAX_BYTES and not self._is_full:
            say(f"covey: {METRICS} has reached its limit of {show_size(MAX_BYTES)}, so further metrics are left out")
        self._is_full = len(self._text) >= MAX_BYTES
        if self._is_full or not new:
            return
        steps = [row["step"] for row in new]
        start, end = self._start_of(min(steps)), self._start_of(max(steps) + 1)
        rows = {row["step"]: row for row in _rows(self._text[start:end].splitlines())}
        for row in new:
            old = rows.get(row["step"], {})
            rows[row["step"]] = old | row if overrides else old | row | old
        merged = "".join(f"{json.dumps(rows[step])}\n" for step in sorted(rows)).encode()
        if merged != self._text[start:end]:
            self._text[start:end] = merged
            self._note_change(start)

    def rewind(self, step: int) -> None:
        """Take back the lines of all later steps, since those are about to be done again."""
        start = self._start_of(step + 1)
        if start < len(self._text):
            del self._text[start:]
            self._note_change(start)

    async def replace(self, text: bytes) -> None:
        """Take the lines of a file or of another launcher in place of ours. Damaged ones are left out."""
        self._text = await asyncio.to_thread(_whole_lines, text)
        if self._text or self._path:
            self._note_change(0)

    async def load(self) -> None:
        """Take the lines that were written together with the checkpoints on disk."""
        for path in metrics_files.listed(self._folder, *([self._earlier] if self._earlier else [])):
            try:
                text = await asyncio.to_thread(path.read_bytes)
            except FileNotFoundError:  # on a shared disk, its writer has just renamed it
                return await self.load() if not path.is_symlink() else None
            self._loaded = path
            return await self.replace(text)
        return None

    async def store(self, saved_step: int) -> None:
        """Write what has changed, durably. `saved_step` is that of this launcher's latest snapshot."""
        async with self._storing:
            start, self._changed_from = self._changed_from, None
            if start is None:
                return
            if not (self._path and self._path.exists()):
                start = 0
            try:
                await asyncio.to_thread(self._write, start, bytes(self._text[start:]), saved_step)
            except OSError as error:
                self._note_change(start)
                raise files.DiskError(f"cannot write the metrics to {self._folder}: {error.strerror}") from None

    def _write(self, start: int, tail: bytes, saved_step: int) -> None:
        target = self._folder / metrics_files.name_for(saved_step, self._writer)
        if start and self._path:
            with self._path.open("r+b") as file:
                file.truncate(start)
                file.seek(start)
                file.write(tail)
            self._path = self._path.replace(target)
            files.sync(target, self._folder)
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as draft:
                draft.write_bytes(tail)
        outdated, self._path = (self._path, self._loaded), target
        for path in metrics_files.listed(self._folder):
            if path != target and (path in outdated or metrics_files.step_of(path.name) <= saved_step):
                path.unlink(missing_ok=True)
        with suppress(OSError):  # a container may write only to the folders in `out`
            _show_as(target, self._out / METRICS)

    def _start_of(self, step: int) -> int:
        """Return where the first line of this step or a later one begins, by bisection."""
        low, high = 0, len(self._text)
        while low < high:
            line = self._text.rfind(b"\n", low, (low + high) // 2) + 1 or low
            match = _STEP.match(self._text, line)
            if match and int(match[1]) >= step:
                high = line
            else:
                low = self._text.index(b"\n", line) + 1
        return low

    def _note_change(self, start: int) -> None:
        self._changed_from = start if self._changed_from is None else min(start, self._changed_from)


def _rows(lines: Iterable[bytes | bytearray]) -> Iterable[dict[str, Any]]:
    """Parse the lines that are whole and begin with their step."""
    for line in lines:
        match = _STEP.match(line)
        with suppress(ValueError, RecursionError):
            if match:
                yield json.loads(line) | {"step": int(match[1])}


def _whole_lines(text: bytes) -> bytearray:
    kept, last = bytearray(), -1
    for row in _rows(text.splitlines()):
        if row["step"] > last:
            kept += f"{json.dumps(row)}\n".encode()
            last = row["step"]
    return kept


def _show_as(source: Path, target: Path) -> None:
    """Give a file a second name or, where the file system has no links, a copy."""
    if target.exists() and target.samefile(source):
        return
    with files.replacing(target) as draft:
        draft.unlink(missing_ok=True)
        try:
            draft.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, draft)
