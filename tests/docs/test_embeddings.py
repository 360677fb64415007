"""The blocks of the page on growing embeddings, run as they stand."""

import pytest

from tests.docs.pages import covers, executed

pytestmark = pytest.mark.services


@covers("embeddings.md", script="table.export(", loading="GrowingEmbedding.load(")
def test_the_script_learns_and_its_table_loads(script, loading, covey, monkeypatch):
    import torch

    from covey import elastic

    assert "100" in covey("launch", "--nproc-per-node=2", "--out=run", covey.write("train.py", script)).stdout
    monkeypatch.chdir(covey.folder)
    found, ids = executed(loading, torch=torch, elastic=elastic), torch.arange(100) << 40
    assert found["vectors"].any(1).tolist() == [True, False]
    assert found["served"](ids).sum(1).tolist() == pytest.approx((ids % 3).tolist(), abs=0.01)


@covers("embeddings.md", block="per_sample_weights=")
def test_features_and_bags_have_the_shapes_that_the_page_gives(block):
    import torch

    from covey import elastic

    found = executed(block, torch=torch, elastic=elastic)
    assert found["pairs"].shape == (2, 2, 8)
    assert found["fields"].count() == 3
    assert {name: one.shape for name, one in found["pooled"].items()} == {"user": (2, 8), "history": (2, 8)}
    assert found["pooled"]["history"].any(1).tolist() == [True, False]
