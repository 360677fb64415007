"""Every strategy and wrapping gives the same bytes at any worker count, wherever it crashes."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from covey.federated import CentralDP
from covey.federated.journal.database import Journal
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
def test_a_crash_at_every_write_to_the_journal_changes_no_byte(ram_path, monkeypatch, after):
    expected, crashed = run(ram_path / "whole"), set()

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
            found = run(ram_path / "broken")
            break
        except Crash:
            assert len(crashed) < 200
    assert found == expected
    assert {name for name, _ in crashed} == {"seal", "charge", "arrive", "commit"}
    journal = ram_path / "broken/journal"
    assert not [*(journal / "seals").iterdir(), *(journal / "vaults").iterdir()]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_goes_on(tmp_path, monkeypatch, version):
    """The folder is what `stored_app` left when it crashed in a private round. Never make it anew."""
    from tests.federated import stored_app

    # The noise that the stored rounds have, so that a new run can be compared with them.
    monkeypatch.setattr(CentralDP, "deviations", lambda *_: ((1 - 3.2**-2) ** -0.5, 1.6))
    out = shutil.copytree(Path(__file__).parents[2] / f"stored/run-{version}", tmp_path / "stored")
    options = {"clients": 4, "workers": 0, "clock": CLOCK}
    found, expected = stored_app.app.run(out=out, resume=True, force=True, **options), stored_app.app.run(**options)
    np.testing.assert_allclose(found.model["w"], expected.model["w"], rtol=1e-9)
    assert [line["clip"] for line in found.metrics] == pytest.approx([line["clip"] for line in expected.metrics])
    assert found.metrics[-1]["epsilon"] is None  # it also streams without privacy
