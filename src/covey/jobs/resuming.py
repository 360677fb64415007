"""Going on, on a coordinator, from the files of an earlier job that have been fetched into a folder here."""

from collections.abc import Sequence
from pathlib import Path

from covey.core import files
from covey.core.blobs import is_digest
from covey.core.errors import UsageError, counted
from covey.core.terminal import say
from covey.core.units import show_size
from covey.jobs.parcels import Parcels
from covey.protocol import bundle, earlier_files, pulling
from covey.protocol.states import CHECKPOINTS, KEPT_FOLDERS, PULLED_MARK, WORK


def pack_earlier(out: Path, parcels: Parcels, code: str | None, checkpoints: Sequence[Path] = ()) -> str | None:
    """Bundle what the folder holds, say what the job goes on from, and return the bundle's digest, if there is one.

    `code` is the bundle that the job starts in. `checkpoints` are sent apart, in place of all others.
    """
    with files.using(out):
        pulling.holds_a_run(out)  # which refuses a file
        folders = [name for name in KEPT_FOLDERS if not (checkpoints and name == CHECKPOINTS)]
        sent = {out / WORK / name: path for name, path in parcels.contents(code).items()}
        paths = [
            path
            for path in _outputs(out, folders)
            if path not in sent or path.stat().st_mtime_ns > sent[path].stat().st_mtime_ns
        ]
        if sum(path.stat().st_size for path in paths) >= bundle.MAX_BYTES or len(paths) >= bundle.MAX_FILES:
            raise UsageError(
                f"{out} holds more than the {show_size(bundle.MAX_BYTES)} or {bundle.MAX_FILES:,} files that can be "
                "sent with a job; move away what the job does not need, or give --out a URL that has the files"
            )
        digest = parcels.pack_outputs(out, paths) if paths else None
        id = _job_of(out)
    if count := len(paths) + len(checkpoints):
        say(f"going on from {counted(count, 'file')} in {out}, as they were last fetched")
    else:
        earlier = f"job {id}" if id else "an earlier job"
        say(
            f"{out} holds nothing to go on from, so the job starts afresh. To go on from {earlier} instead, "
            f"cancel this one, run `covey pull {id or 'ID'} --out {out}`, and resume again"
        )
    return digest


def mark(out: Path, id: str) -> None:
    """Give the folder to the job that has resumed from it, so that its outputs may be fetched there."""
    with files.using(out):
        out.mkdir(parents=True, exist_ok=True)
        (out / PULLED_MARK).write_text(id)


def _outputs(out: Path, folders: Sequence[str]) -> list[Path]:
    """The files in these sub-folders, less what an interrupted pull has left half fetched."""
    return [
        path
        for folder in folders
        for path in (out / folder).rglob("*")
        if path.is_file()
        and earlier_files.is_output(path.relative_to(out).as_posix())
        and not (path.suffix == ".partial" and is_digest(path.stem))
    ]


def _job_of(out: Path) -> str | None:
    """The job that the folder was last given to."""
    text = (out / PULLED_MARK).read_text(errors="replace") if (out / PULLED_MARK).is_file() else ""
    return text if text.isalnum() else None
