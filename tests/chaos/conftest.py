import random
import threading

import pytest

from tests.chaos.findings import Findings
from tests.chaos.stand_in import StandIn


@pytest.fixture
def findings(tmp_path):
    return Findings(tmp_path)


@pytest.fixture
def testbed(covey):
    return StandIn(covey)


@pytest.fixture
def make(testbed, findings):
    """A job of the given kind, which is not submitted."""
    return lambda kind: kind(testbed, findings, kind.kind, random.Random(0), threading.Event())
