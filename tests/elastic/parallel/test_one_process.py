"""What needs no second rank: the trial's traces, transformers' models, first values, and bad arguments."""

import copy
import random

import pytest

from covey import elastic
from covey.core.errors import UsageError

pytestmark = pytest.mark.services


def planned(model, **options):
    import torch

    from tests.elastic.parallel import models

    def trial(model, size):
        return models.text_loss(model, models.texts(size))

    defaults = {"optimizer": lambda weights: torch.optim.Adam(weights, 0.01), "trial": trial, "batch_size": 8}
    return elastic.parallelize(model, **defaults | options)


def test_the_trial_leaves_no_trace():
    import torch

    from tests.elastic.parallel import models

    model, own, outside = models.Awkward(), torch.Generator().manual_seed(3), torch.ones((), requires_grad=True)
    table = elastic.GrowingEmbedding(4)
    models.point_loss(model, models.points(8)).backward()

    def trial(model, size):
        rows = torch.randn(size, 4, generator=own) + torch.rand(()) + random.random() + table(torch.arange(size))
        return models.point_loss(model, rows) * outside

    def everything():
        gradients = [one.grad for one in (*model.parameters(), outside)]
        return [model.state_dict(), gradients, own.get_state(), torch.get_rng_state(), random.getstate()]

    before = copy.deepcopy(everything())
    planned(model, trial=trial, checkpointing=True)
    torch.testing.assert_close(everything(), before, atol=0, rtol=0)
    assert (table.count(), table.training) == (0, True)


def test_a_transformers_model_is_initialised_by_its_own_rule_and_checkpointed_with_its_cache_on():
    import torch

    from tests.elastic.parallel import models

    torch.manual_seed(0)
    with torch.device("meta"):
        model = models.gpt2()
    plan, alone = planned(model, checkpointing=True, precision="float32"), models.gpt2()
    assert plan.checkpointing == 2
    assert model.lm_head.weight is model.transformer.wte.weight
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.25)
    alone.load_state_dict(plan.full_state_dict())
    for one in (model, alone):
        models.text_loss(one, models.texts(8)).backward()
    torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (model, alone)))


def test_batch_normalisation_refuses_only_a_batch_that_the_plan_has_split():
    from tests.elastic.parallel import models

    plan = planned(models.Awkward(), trial=lambda model, size: model(models.points(size)).sum(), batch_size=None)
    for sizes in ([plan.micro_batch], [plan.micro_batch], [4, 4, 4]):
        for size in sizes:
            models.point_loss(plan.model, models.points(size)).backward()
        plan.optimizer.step()
    first, second = models.points(plan.micro_batch + 1).tensor_split(2)
    models.point_loss(plan.model, first).backward()
    with pytest.raises(UsageError, match="batch_size="):
        plan.model(second)


def test_bfloat16_trains_when_it_is_pinned():
    import torch

    from tests.elastic.parallel import models

    torch.manual_seed(0)
    plan = planned(models.Gpt(), precision=torch.bfloat16)
    for _ in range(15):
        plan.optimizer.zero_grad()
        with plan.autocast():
            assert plan.model(models.texts(1)).dtype == torch.bfloat16
            loss = models.text_loss(plan.model, models.texts(8))
        loss.backward()
        plan.optimizer.step()
    assert loss < 3  # from 4.2


@pytest.mark.parametrize("fault", ["weight", "buffer", "scaled"])
def test_first_values_that_cannot_be_known_are_refused(fault):
    import torch

    from tests.elastic.parallel import models

    with torch.device("meta"):
        model = models.Gpt()
        if fault == "weight":
            model.layers[1].extra = torch.nn.Parameter(torch.zeros(3))
        elif fault == "buffer":
            model.register_buffer("extra", torch.arange(3))
        else:
            torch.nn.init.normal_(model.layers[0].out.weight, std=0.001)
    with pytest.raises(UsageError, match=r"meta device.*(extra|layers\.0\.out\.weight).*reset_parameters"):
        planned(model)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"memory": "lots"}, "is not a size"),
        ({"memory": 2}, "at least 1M"),
        ({"memory": "10M"}, r"It would take \d+M a rank on 1 rank"),
        ({"sharding": "tensor"}, "sharding takes 'ddp'"),
        ({"precision": "fp8"}, "precision takes"),
        ({"micro_batch": 0}, "micro_batch"),
        ({"checkpointing": "yes"}, "checkpointing"),
        ({"optimizer": None}, "takes a function"),
        ({"optimizer": list}, "has to return a torch optimiser"),
        ({"trial": lambda model, size: 1.0}, "has returned float"),
        ({"trial": lambda model, size: model.head.weight.sum().detach()}, "has no gradient"),
    ],
)
def test_bad_arguments_get_a_clear_error(options, said):
    from tests.elastic.parallel import models

    with pytest.raises(UsageError, match=said):
        planned(models.Gpt(), **options)
