"""The short form of the chaos run."""

import re
import sys
from pathlib import Path

import pytest

from covey.runtimes.execution.tools import call
from tests.chaos.run import KINDS

pytestmark = pytest.mark.services


@pytest.mark.timeout(600)
def test_a_short_chaos_run_finds_no_promise_broken():
    flags = ["--seed=2", "--faults=16", "--pause=0.6", "--outage=2", "--length=0.35"]
    status, said = call([sys.executable, "-m", "tests.chaos", *flags], cwd=Path(__file__).parents[2])
    assert status == 0, said
    assert re.search(r"^16 faults, \d+ jobs, 0 violations", said, re.MULTILINE), said
    # Malformed updates are judged only in a job that succeeds, and a flipped bit may end the one that has them.
    promises = "123456" if re.search(r"^ +federated +succeeded", said, re.MULTILINE) else "12356"
    assert set(re.findall(r"^ +(\d) +\w.* \d+ *$", said, re.MULTILINE)) >= set(promises), said  # each was checked
    assert set(re.findall(r"^ +([a-z]+) ", said, re.MULTILINE)) >= {"kill", "flip", "fill", *KINDS}, said
