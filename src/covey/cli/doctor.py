"""`covey doctor`, which prints what `covey.diagnostics` finds."""

import sys
from itertools import chain

from covey.cli.output import AsJson, Server, cell, print_json
from covey.core.console.reporting import FAILED, reported


def doctor(as_json: AsJson = False, server: Server = None) -> None:
    """Check this machine, and the link to a coordinator.

    Each finding that is not ok says what to do. Exits with 1 only if something is broken.

    Example: covey doctor --server example.org
    """
    with reported():
        from covey.diagnostics import coordinator, machine

        found = []
        for finding in chain(machine.findings(), coordinator.findings(server)):
            found.append(finding)
            if not as_json:  # as they come, since the next may wait on the network
                print(f"{finding.status:<8} {finding.check:<13} {cell('detail', finding.detail)}", flush=True)
                if finding.advice:
                    print(f"{'':<22} -> {cell('advice', finding.advice)}", flush=True)
        if as_json:
            print_json([finding._asdict() for finding in found])
    if any(finding.status == "broken" for finding in found):
        sys.exit(FAILED)
