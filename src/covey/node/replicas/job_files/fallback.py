"""Deciding whether a job can go on without its damaged files, from the checkpoint before."""

import re
from collections import defaultdict
from collections.abc import Collection

from covey.core.errors import Damaged, sample
from covey.protocol.states import TENSORBOARD

# Not any number will do: shard-0 is no checkpoint before shard-1.
_NUMBERED = re.compile(r"(.*?(?:step|epoch|iter(?:ation)?|round|ckpt|checkpoint)s?[-_=.]?)(\d+)", re.IGNORECASE)


def files_to_skip(damaged: Collection[str], names: Collection[str]) -> set[str]:
    """The damaged files among `names`, and the rest of their checkpoints, such as all of `step-20/`.

    Raises `Damaged` unless each belongs to a numbered checkpoint, and another of that series is whole.
    """
    series: defaultdict[str, defaultdict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        found = _NUMBERED.match(name)
        if found:
            series[found[1]][int(found[2])].add(name)
    skipped = {name for name in damaged if name.startswith(f"{TENSORBOARD}/")}  # which no program goes on from
    for checkpoints in series.values():
        spoilt = [files for files in checkpoints.values() if not files.isdisjoint(damaged)]
        if len(spoilt) < len(checkpoints):
            skipped.update(*spoilt)
    needed = sorted(set(damaged) - skipped)
    if needed:
        raise Damaged(
            f"the saved copy of {sample(needed)} is damaged or missing, and there is no other checkpoint to go on from"
        )
    return skipped
