"""Every strategy and wrapping gives the same bytes at any worker count, wherever it crashes."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from covey.federated.journal import Journal
from tests.cluster import outputs
from tests.federated import composed_app

SITES = {f"n{at}": {"privacy_key": "k"} for at in range(4)}
CLOCK = {"spread": 1}


class Crash(BaseException):
    pass


def run(out, **options):
    composed_app.app.run(**{"clients": SITES, "workers": 0, "out": out, "clock": CLOCK, "resume": True, **options})
    return outputs(out)


def test_workers_change_no_byte(tmp_path):
    assert run(tmp_path / "inline") == run(tmp_path / "pool", workers=2)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
def test_a_crash_at_every_write_to_the_journal_changes_no_byte(tmp_path, monkeypatch, after):
    expected, crashed = run(tmp_path / "whole"), set()

    def crashing(name):
        write = getattr(Journal, name)

        def once_each(self, *args):
            if (place := (name, repr(args[0]))) in crashed:
                return write(self, *args)
            crashed.add(place)
            if after:
                write(self, *args)
            raise Crash

        return once_each

    for name in ("seal", "charge", "arrive", "commit"):
        monkeypatch.setattr(Journal, name, crashing(name))
    for _ in itertools.count():
        try:
            found = run(tmp_path / "broken")
            break
        except Crash:
            assert len(crashed) < 200
    assert found == expected
    assert {name for name, _ in crashed} == {"seal", "charge", "arrive", "commit"}
    journal = tmp_path / "broken/journal"
    assert not [*(journal / "seals").iterdir(), *(journal / "vaults").iterdir()]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_goes_on(tmp_path, version):
    """The folder is what `stored_app` left when it crashed in a private round. Never make it anew."""
    from tests.federated import stored_app

    out = shutil.copytree(Path(__file__).parents[1] / f"stored/run-{version}", tmp_path / "stored")
    options = {"clients": 4, "workers": 0, "clock": CLOCK}
    found, expected = stored_app.app.run(out=out, resume=True, force=True, **options), stored_app.app.run(**options)
    np.testing.assert_allclose(found.model["w"], expected.model["w"], rtol=1e-9)
    assert found.metrics == [pytest.approx(line) for line in expected.metrics]
