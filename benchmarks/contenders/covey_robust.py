"""One of Covey's robust aggregates, on updates that wait in a spool as in a run: `covey_robust NAME FOLDER`."""

import sys
from pathlib import Path

from benchmarks.contenders import poisoned
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.robust.rules import Median, MultiKrumRule, TrimmedMean
from covey.federated.aggregate.spool import Spool, put

AGGREGATES = {
    "Median": Median(),
    "Trimmed mean": TrimmedMean(poisoned.TRIM),
    "Multi-Krum": MultiKrumRule(poisoned.FAULTY),
}


def main(name: str, folder: Path) -> None:
    spool = Spool(folder)
    replies = {
        client: Reply(client, weight=1, update=put(spool.path, str(client), update))
        for client, update in enumerate(poisoned.updates())
    }
    poisoned.record(folder, lambda: Results(replies, spool), AGGREGATES[name])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
