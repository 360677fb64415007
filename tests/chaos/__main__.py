"""Mix jobs of every kind on a cluster of its own, break it at random, and check Covey's promises."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos import disks
from tests.chaos.faults import VERBS, deck_of
from tests.chaos.findings import Findings
from tests.chaos.run import KINDS, Run
from tests.chaos.testbed import Testbed

NODES = DEVICES = 3


def positive(text):
    if not 0 < (number := float(text)) < float("inf"):
        raise ValueError
    return number


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the jobs, the faults and their lengths")
    parser.add_argument("--faults", type=int, default=500, help="how many to deal out")
    parser.add_argument("--minutes", type=positive, default=30, help="deal out none after so long")
    parser.add_argument("--pause", type=positive, default=1.0, help="mean seconds between faults")
    parser.add_argument("--outage", type=positive, default=20, help="most seconds for which something stays down")
    parser.add_argument(
        "--jobs", nargs="+", choices=KINDS, default=list(KINDS), help="each runs at all times; name one twice for two"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="FAULT", default=VERBS, help="kinds of fault, or with their victim, as flip:blob"
    )
    parser.add_argument("--length", type=positive, default=1, help="of the jobs, as a share of their usual one")
    args = parser.parse_args()
    if unknown := [name for name in args.only if not deck_of([name])]:
        parser.error(f"there is no fault {unknown[0]}; there are {', '.join(sorted(map(':'.join, {*deck_of(VERBS)})))}")
    deck = deck_of(args.only)
    if fills := any(verb == "fill" for verb, _ in deck):
        disks.enter_namespace()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    findings, testbed = Findings(folder), Testbed(folder, NODES, DEVICES * ("device" in args.jobs))
    findings.note(f"seed {args.seed}, in {folder}", aloud=True)
    status = None
    try:
        if fills:
            testbed.mount_disks()
        testbed.open()
        run = Run(testbed, findings, args.seed, args.outage, deck)
        run.play([KINDS[name] for name in args.jobs], args.length, args.faults, args.minutes, args.pause)
        status = 0
    except KeyboardInterrupt:
        status = 130
    finally:
        testbed.close(keep=status != 0 or bool(findings.violations))
    findings.show()
    if status := 1 if findings.violations else status:
        print(f"the logs, and a diary of the faults, are in {folder}")
    else:
        shutil.rmtree(folder)
    return status


sys.exit(main())
