"""The script of the page on automatic parallelism, run as it stands."""

import pytest

from tests.docs.pages import covers

pytestmark = pytest.mark.services


@covers("parallelize.md", script="elastic.parallelize(")
def test_the_script_learns_and_saves_its_whole_model(script, covey):
    import torch
    from torch import nn

    covey("launch", "--nproc-per-node=2", covey.write("train.py", script))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(2)), nn.Linear(16, 1))
    model.load_state_dict(torch.load(covey.folder / "model.pt"))
    rows = torch.randn(500, 16, generator=torch.Generator().manual_seed(1))
    assert nn.functional.mse_loss(model(rows), rows[:, :1]) < 0.05  # from 1
