"""Showing users their own frames, and none of ours."""

import contextlib
import sys
import traceback
from pathlib import Path
from types import FrameType

import covey
from covey.core.errors import CoveyError, UsageError

_OURS = (f"{Path(covey.__file__).parent}/", contextlib.__file__, "<frozen ")
_ON_OUR_BEHALF = ("<string>", f"{Path(contextlib.__file__).with_name('asyncio')}/")  # dataclasses, `-c`, event loops


def is_ours(filename: str) -> bool:
    """Whether a frame in this file is Covey's, or the standard library's on Covey's behalf."""
    return filename.startswith((*_OURS, *_ON_OUR_BEHALF))


def users_traceback(error: BaseException) -> str:
    """Format an exception without Covey's frames. One that has no others is a bug of ours, and keeps them."""
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        theirs = [frame for frame in link.stack if not frame.filename.startswith(_OURS)]
        if theirs or isinstance(error, SyntaxError):
            link.stack[:] = theirs
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip()


def users_frames(error: BaseException) -> str:
    """The traceback alone, with no message of any exception."""
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(_frames(error))])


def explain(error: BaseException) -> str:
    """What to tell the user: our own errors in a line or two, and theirs with its traceback."""
    if not (isinstance(error, CoveyError) or (isinstance(error, OSError) and not users_line(error))):
        return users_traceback(error)
    line = users_line(error) if isinstance(error, UsageError) else None
    return f"error: {error}" + (f"\n  at {line}" if line else "")


def users_line(error: BaseException) -> str | None:
    """The innermost place in the user's code that an exception passed through."""
    frames = [frame for frame in _frames(error) if not is_ours(frame.filename)]
    frames = [frame for frame in frames if "-packages/torch/" not in frame.filename] or frames
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else None


def call_site() -> str:
    """Name the user's line that called us, in a way that survives a move of the file or the function."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return f"{frame.f_code.co_name}+{frame.f_lineno - frame.f_code.co_firstlineno}"


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
