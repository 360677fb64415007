"""Keeping the files of Lightning's ModelCheckpoint as an unbroken run would leave them."""

import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

from covey.core.console.terminal import say
from covey.elastic import launcher_connection

_VERSION = re.compile(r"/version_\d+/checkpoints$")


class CheckpointFiles:
    """Lets a restart write over the checkpoints of the steps that it does again.

    Lightning would take them for another run's, write `best-v1.ckpt` from then on, and leave `best.ckpt` stale. So each
    checkpoint gets a stamp, which tells this run's files from those of any other in the same folder.

    A file that Lightning deletes is only `retired`, until a save of Covey's no longer names it.
    """

    def __init__(self, trainer: Any) -> None:
        assert launcher_connection.current
        self.run = launcher_connection.current.invocation.job  # the first job's, through any resumes
        self._trainer, self._write = trainer, trainer.strategy.save_checkpoint
        self._first_step = 0
        self._written: set[str] = set()  # since the script started
        self.retired: list[str] = []
        self._remove = trainer.strategy.remove_checkpoint
        trainer.strategy.save_checkpoint = self._write_stamped
        trainer.strategy.remove_checkpoint = lambda path: self.retired.append(str(path))

    def remove_retired(self) -> None:
        """Delete the files that Lightning is done with."""
        while self.retired:
            self._remove(self.retired.pop())

    def stop_retiring(self) -> None:
        """Let Lightning delete its files at once again."""
        self._trainer.strategy.remove_checkpoint = self._remove

    def forget_lost(self) -> None:
        """Take from each ModelCheckpoint's best those that are gone, as when a job goes back to an older save."""
        for callback in self._trainer.checkpoint_callbacks:
            best = getattr(callback, "best_k_models", {})
            paths = self._trainer.strategy.broadcast(list(best) if getattr(callback, "save_top_k", 0) > 0 else [])
            lost = [path for path in paths if not type(callback).file_exists(callback, path, self._trainer)]
            if not lost:
                continue
            if self._trainer.is_global_zero:
                say(f"covey: {', '.join(lost)} is gone, so ModelCheckpoint goes on without it")
            callback.best_k_models = {
                path: best[path] for path, kept in zip(best, paths, strict=True) if kept not in lost
            }
            ranked = sorted(callback.best_k_models, key=best.__getitem__, reverse=callback.mode == "max") or [""]
            callback.best_model_path, callback.kth_best_model_path = ranked[0], ranked[-1]
            callback.best_model_score = best.get(ranked[0])

    def watch(self) -> None:
        """Hide from each ModelCheckpoint the files that this run wrote after the step at which it now begins."""
        self._first_step = self._trainer.global_step
        for callback in self._trainer.checkpoint_callbacks:
            if hasattr(callback, "file_exists"):
                callback.file_exists = partial(self._is_taken, callback.file_exists)

    def _write_stamped(self, checkpoint: dict[str, Any], filepath: Any, *arguments: Any, **options: Any) -> None:
        self._written.add(str(filepath))
        self.retired = [path for path in self.retired if path != str(filepath)]
        stamp = f"run {self.run} at step {self._trainer.global_step}."
        self._write(checkpoint | {"covey": stamp}, filepath, *arguments, **options)

    def _is_taken(self, exists: Any, filepath: Any, trainer: Any) -> bool:
        if not exists(filepath, trainer):
            return False
        is_unknown = trainer.is_global_zero and str(filepath) not in self._written
        is_undone = is_unknown and self._stamped_step(filepath) > self._first_step
        return not trainer.strategy.reduce_boolean_decision(is_undone or str(filepath) in self.retired, all=False)

    def _stamped_step(self, path: Any) -> int:
        """The step at which this run wrote a file, or -1 if it did not. Nothing is unpickled."""
        path = Path(path, "meta.pt") if Path(path).is_dir() else path  # a sharded checkpoint is a folder
        try:
            with zipfile.ZipFile(path) as archive:
                pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        except (OSError, zipfile.BadZipFile):
            return -1
        stamp = re.search(rb"run %b at step (\d+)\." % re.escape(self.run.encode()), pickled)
        return int(stamp[1]) if stamp else -1


def keep_folder(callback: Any, saved: dict[str, Any]) -> None:
    """Let a ModelCheckpoint go on with its files, which it forgets if its folder has another path.

    The default folder is named after the logger's version, which each start counts up. And on another node, the job's
    files lie elsewhere. If the script names a new folder at each start, as after the time, they stay in the old one.
    """
    before = saved.get("dirpath")
    if not (before and callback.dirpath):
        return
    version = _VERSION.search(before)
    if version:
        callback.dirpath = _VERSION.sub(version[0], callback.dirpath)

    def moved(path: Any) -> Any:
        if not (isinstance(path, str) and path.startswith(before)):
            return path
        there = callback.dirpath + path.removeprefix(before)
        return path if Path(path).is_file() and not Path(there).exists() else there

    saved.update({key: moved(value) for key, value in saved.items()})
    saved["best_k_models"] = {moved(path): score for path, score in saved.get("best_k_models", {}).items()}
