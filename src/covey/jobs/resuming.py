"""Resuming as a new job on a coordinator: the earlier job's files are fetched to a folder here, and sent with it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from covey.core.console.terminal import say
from covey.core.errors import UsageError, counted
from covey.core.storage import files
from covey.core.storage.blobs import is_digest
from covey.core.text.units import show_size
from covey.jobs import connection
from covey.jobs.bundles import JobBundles
from covey.protocol.bundles import bundle
from covey.protocol.client import following, pulling
from covey.protocol.client.link import Rejected
from covey.protocol.job_files import earlier_files
from covey.protocol.states import AWAITED_MARK, CHECKPOINTS, KEPT_FOLDERS, PULLED_MARK, UNFINISHED, WORK


def fetch_awaited(out: Path, server: str | None, *, is_forced: bool) -> None:
    """Bring the folder up to date with the job that was last submitted with it, which must have ended."""
    with files.using(out):
        id = pulling.awaited_job(out)
    if id and server:
        with connection.connected(server) as link:
            try:
                state = following.current(link, id)["state"]
            except Rejected as error:
                if error.status != 404:
                    raise
            else:
                if state in UNFINISHED:
                    raise UsageError(
                        f"job {id}, whose files go to {out}, is still {state}. "
                        f"`covey logs -f {id}` follows it; to resume it, first run `covey cancel {id}`"
                    )
                pulling.pull(link, id, out)
    if not is_forced:
        pulling.check_nothing_awaited(out)


def pack_earlier(out: Path, bundles: JobBundles, code: str | None, checkpoints: Sequence[Path] = ()) -> str | None:
    """Bundle what the folder holds, and return the bundle's digest, if there is one.

    `code` is the bundle that the job starts in. `checkpoints` are sent apart, in place of all others.
    """
    with files.using(out):
        pulling.holds_a_run(out)  # which refuses a file
        folders = [name for name in KEPT_FOLDERS if not (checkpoints and name == CHECKPOINTS)]
        sent = {out / WORK / name: path for name, path in bundles.contents(code).items()}
        paths = [
            path
            for path in outputs_in(out, folders)
            if path not in sent or path.stat().st_mtime_ns > sent[path].stat().st_mtime_ns
        ]
        if sum(path.stat().st_size for path in paths) >= bundle.MAX_BYTES or len(paths) >= bundle.MAX_FILES:
            raise UsageError(
                f"{out} holds more than the {show_size(bundle.MAX_BYTES)} or {bundle.MAX_FILES:,} files that can be "
                "sent with a job; move away what the job does not need, or give --out a URL that has the files"
            )
        return bundles.pack_outputs(out, paths) if paths else None


def announce(out: Path, count: int) -> None:
    """Say that the job goes on from so many of the folder's files."""
    if count:
        say(f"going on from {counted(count, 'file')} in {out}")
    else:
        say(
            f"{out} holds nothing to go on from, so the job starts afresh. To go on from an earlier job instead, "
            f"cancel this one, run `covey pull ID --out {out}`, and resume again"
        )


def mark(out: Path, id: str) -> None:
    """Give the folder to a job on a coordinator, so that its outputs may be fetched there, and a resume finds it."""
    with files.using(out):
        out.mkdir(parents=True, exist_ok=True)
        (out / PULLED_MARK).write_text(id)
        (out / AWAITED_MARK).write_text(id)


def remove_if_unused(out: Path) -> bool:
    """Delete a folder that no file has come to. Return whether it was one."""
    if any(out.glob("[!.]*")):
        return False
    shutil.rmtree(out)
    return True


def outputs_in(out: Path, folders: Sequence[str]) -> list[Path]:
    """The files in these sub-folders, less what an interrupted pull has left half fetched."""
    return [
        path
        for folder in folders
        for path in (out / folder).rglob("*")
        if path.is_file()
        and earlier_files.is_output(path.relative_to(out).as_posix())
        and not (path.suffix == ".partial" and is_digest(path.stem))
    ]
