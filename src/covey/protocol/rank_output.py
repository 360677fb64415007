"""Where the output of an elastic job's ranks goes: torchrun's rules for it, and its way to a coordinator.

On a node, a launcher's log is made of records, which say whose each piece of text is. A record is one line:
`\\x1e`, the rank, its flags, `\\x1f` and the text. All that is not in a record is Covey's own, and is no rank's.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from covey.core.errors import UsageError

STDOUT, STDERR = 1, 2  # their descriptors, and their bits in --redirects and --tee

_HIDDEN, _UNFINISHED = "h", "u"  # the record is for the rank's own log alone; its text does not end a line
_RECORD = re.compile(r"\x1e([0-9]{1,7})(h?)(u?)\x1f([^\n]*)\n?")
_RECORD_CHARACTERS = 8 << 10  # so that a piece of a log has room for a whole one


class StreamRoute(NamedTuple):
    """What becomes of one worker's standard output, or of its standard error."""

    is_filed: bool  # it goes to a file
    is_shown: bool  # it goes to the console, behind a prefix if it is filed too


def streams_of(text: str, local_rank: int, flag: str) -> int:
    """Return the bits that a value of --redirects or --tee, such as `3` or `0:1,1:2`, gives to a local rank."""
    if re.fullmatch("[0-3]", text):
        return int(text)
    if not re.fullmatch("[0-9]{1,3}:[0-3](,[0-9]{1,3}:[0-3])*", text):
        raise UsageError(
            f"{flag} takes 1 for stdout, 2 for stderr, 3 for both or 0; or one for each local rank, as 0:1,1:3. "
            f"Not {text[:40]!r}"
        )
    pairs = (pair.split(":") for pair in text.split(","))
    return {int(rank): int(bits) for rank, bits in pairs}.get(local_rank, 0)


def ranks_of(text: str) -> set[int]:
    """Return the local ranks in a value of --local-ranks-filter. An empty one has none, and filters nothing."""
    if text and not re.fullmatch(" *[0-9]{1,3} *(, *[0-9]{1,3} *)*", text):
        raise UsageError(f"--local-ranks-filter takes local ranks, as 0,1,2. Not {text[:40]!r}")
    return set(map(int, text.split(","))) if text else set()


def route(stream: int, local_rank: int, redirects: str, tee: str, ranks_filter: str) -> StreamRoute:
    """Decide where a stream goes, as torchrun does with the values of these three flags."""
    is_teed = bool(streams_of(tee, local_rank, "--tee") & stream)
    is_redirected = bool(streams_of(redirects, local_rank, "--redirects") & stream)
    passes = local_rank in (ranks_of(ranks_filter) or {local_rank})
    return StreamRoute(is_filed=is_teed or is_redirected, is_shown=passes and (is_teed or not is_redirected))


def as_records(text: str, rank: int, *, is_shown: bool) -> str:
    """Return a rank's text as records. Unless it `is_shown`, it is left out of all logs but that rank's."""
    head, records = f"\x1e{rank}{_HIDDEN * (not is_shown)}", []
    for piece in re.findall(f"[^\n]{{1,{_RECORD_CHARACTERS}}}\n?|\n", text):
        records.append(f"{head}\x1f{piece}" if piece.endswith("\n") else f"{head}{_UNFINISHED}\x1f{piece}\n")
    return "".join(records)


def without_records(log: str, *, keeps_hidden: bool = False) -> str:
    """Return a launcher's log as a console would have shown it."""
    return _RECORD.sub(lambda record: _text_of(record) if keeps_hidden or not record[2] else "", log)


def by_rank(log: str) -> dict[int, str]:
    """Return each rank's own text in a launcher's log."""
    pieces = defaultdict(list)
    for record in _RECORD.finditer(log):
        pieces[int(record[1])].append(_text_of(record))
    return {rank: "".join(texts) for rank, texts in pieces.items()}


def _text_of(record: re.Match[str]) -> str:
    return record[4] + "\n" * (not record[3])
