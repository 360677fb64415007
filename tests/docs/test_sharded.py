"""The blocks of the page on sharded state, run as they stand."""

import pytest

from tests.docs.pages import covers, executed

pytestmark = pytest.mark.services


@covers("sharded.md", script="fully_shard(", loading="elastic.load(")
def test_the_sharded_script_learns_and_its_checkpoint_loads_whole(script, loading, covey, monkeypatch):
    import torch

    from covey import elastic

    covey("launch", "--nproc-per-node=2", "--out=run", covey.write("train.py", script))
    monkeypatch.chdir(covey.folder)
    net = executed(loading, torch=torch, elastic=elastic)["net"]
    assert net.weight[0].tolist() == pytest.approx([1, -2, 3], abs=1e-3)
