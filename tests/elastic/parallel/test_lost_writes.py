"""A model on the meta device gets the values that its author meant, or is refused."""

import runpy

import pytest

from covey.core.errors import UsageError

pytestmark = pytest.mark.services

SCRIPT = """
import torch
from torch import nn
from covey.elastic.parallel.applying.first_values import FirstValues

def widen(layer):
    if isinstance(layer, nn.Linear):
        layer.weight.data.normal_(0, 0.5)

def average(model):
    model.layer.weight.data.mul_(0.9)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        {constructor}

    def prepare(self):
        nn.init.orthogonal_(self.layer.weight)

    def reset_parameters(self):
        {reset}

with torch.device("meta"):
    model = Model()
{script}
FirstValues(model, 0).fill(list(model.modules()), torch.device("cpu"))
"""


def made(folder, constructor="pass", reset="pass", script=""):
    path = folder / "script.py"
    path.write_text(SCRIPT.format(constructor=constructor, reset=reset, script=script))
    return runpy.run_path(str(path))["model"]


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ({"constructor": "nn.init.trunc_normal_(self.layer.weight, std=0.02)"}, "trunc_normal_"),
        ({"constructor": "self.prepare()"}, "orthogonal_"),
        ({"constructor": "self.apply(widen)"}, "data.normal_"),
        ({"constructor": "self.layer.weight = nn.Parameter(torch.zeros(64, 64))"}, "Parameter"),
        ({"constructor": "self.words = nn.Embedding.from_pretrained(torch.ones(9, 4))"}, "from_pretrained"),
        ({"script": "model.apply(widen)"}, "data.normal_"),
    ],
)
def test_a_write_that_the_meta_device_has_lost_is_refused_by_its_line(tmp_path, code, named):
    with pytest.raises(UsageError, match=f"{named}.* had no effect"):
        made(tmp_path, **code)


def test_the_same_write_counts_once_it_is_in_reset_parameters(tmp_path):
    model = made(tmp_path, constructor="self.reset_parameters()", reset="self.apply(widen)")
    assert model.layer.weight.std().item() == pytest.approx(0.5, rel=0.1)
