"""What a State has to be given, and what it makes of ranks and arguments that differ."""

import copy
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import UsageError

pytestmark = pytest.mark.services


class Holder:
    def __init__(self, state_dict):
        self.state_dict = state_dict


@pytest.mark.parametrize("kept", ["itself", "clones", "halves", "lists", "frozen", "average", "nothing"])
def test_weights_count_as_kept_in_any_form_that_follows_them(kept):
    import torch

    from covey.elastic.training.coverage import CoverageCheck

    body, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 3).requires_grad_(kept != "frozen")
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])
    forms = {"clones": torch.clone, "halves": torch.Tensor.half, "lists": torch.Tensor.tolist}
    others = {name: Holder(lambda: list(map(forms[kept], head.parameters()))) for name in forms}
    others |= {"itself": head, "average": copy.deepcopy(head)}
    objects = {"body": body, "optimizer": optimizer, "other": others.get(kept, torch.nn.Module())}
    before = head.weight.clone()
    if kept in ("average", "nothing"):
        with pytest.raises(UsageError, match=r"Adam trains 2 parameters .* \(3, 2\), \(3,\)"):
            CoverageCheck(objects)
    else:
        CoverageCheck(objects)
    assert head.weight.equal(before)


def test_an_optimiser_that_state_was_not_given_is_checked_once_it_lasts(covey):
    source = """
        import torch
        from covey import elastic

        model, head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 4)
        state, optimizer = elastic.State(model=model), torch.optim.SGD(model.parameters())
        optimizer.step()  # a warm-up
        for batch in state.batches(9, batch_size=1):
            torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()  # as for an adversarial example
            if batch.step == 3:
                optimizer.add_param_group({"params": head.weight})
            optimizer.step()
            print(batch.step)
    """
    done = covey("launch", "--max-restarts=3", covey.write("a.py", source), status=1)
    assert (done.stdout, "1 parameter that elastic.State was not given" in done.stderr) == ("0\n1\n2\n", True)


@pytest.mark.parametrize(("change", "reached"), [("optimizer.step()", ""), ("model.bias.data += 1", "went on\n")])
def test_a_script_that_trains_with_no_loop_of_its_state_is_refused(covey, change, reached):
    source = f"""
        import torch
        from covey import elastic

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        elastic.State(model=model)
        {change}
        print("went on")
    """
    done = covey("launch", covey.write("a.py", source), status=1)
    assert (done.stdout, "trains outside state.batches()" in done.stderr) == (reached, True)


def test_a_warm_up_may_come_before_a_loop_in_an_installed_package(covey):
    (covey.folder / "site-packages").mkdir()
    covey.write("site-packages/trainer.py", "def fit(state): print(len(list(state.batches(3, batch_size=1))))")
    source = """
        import os, sys
        import torch
        from covey import elastic

        sys.path.append(os.path.abspath("site-packages"))
        import trainer

        model = torch.nn.Linear(1, 1)
        state = elastic.State(model=model)
        torch.optim.SGD(model.parameters()).step()
        trainer.fit(state)
    """
    assert covey("launch", covey.write("a.py", source)).stdout == "3\n"


@given(st.integers(2, 40_000), st.data())
def test_a_tensor_differs_among_ranks_if_two_numbers_have_changed_places(length, data):
    import torch

    from covey.elastic.training.saving import ranks

    ours = {"model": {"same": torch.ones(3), "counts": torch.arange(length, dtype=torch.int32)}, "plain": 1}
    theirs = copy.deepcopy(ours)
    pair = data.draw(st.lists(st.integers(0, length - 1), min_size=2, max_size=2, unique=True))
    theirs["model"]["counts"][pair] = theirs["model"]["counts"][pair[::-1]]
    parts = ranks.own_parts(theirs, [ranks.checksums_of(ours), ranks.checksums_of(theirs)])
    assert (list(parts), list(parts["model"]["entries"])) == (["model"], ["counts"])
    assert ranks.with_part(ours["model"], parts["model"])["counts"].equal(theirs["model"]["counts"])


def test_a_tensor_differs_among_ranks_if_only_its_signs_do():
    import torch

    from covey.elastic.training.saving import ranks

    noise = torch.linspace(1, 2, 20_480, dtype=torch.float64)
    assert ranks.checksums_of({"search": {"noise": noise}}) != ranks.checksums_of({"search": {"noise": -noise}})


@pytest.mark.parametrize("schedule", ["none", "cosine", "warm-up", "chained"])
def test_a_forced_resume_trains_at_the_rate_that_the_new_arguments_give(schedule):
    import torch
    from torch.optim import lr_scheduler as schedules

    from covey.elastic.training.saving import hyperparameters

    def made(lr, steps):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr)
        if schedule == "none":
            return {"optimizer": optimizer}
        scheduler = schedules.CosineAnnealingLR(optimizer, steps)
        if schedule == "warm-up":
            scheduler = schedules.SequentialLR(optimizer, [schedules.LinearLR(optimizer), scheduler], [3])
        if schedule == "chained":
            scheduler = schedules.ChainedScheduler([scheduler, schedules.ExponentialLR(optimizer, 0.9)])
        return {"optimizer": optimizer, "scheduler": scheduler}

    def rate_after(objects, steps):
        for one in [*objects.values()] * steps:
            one.step()
        return objects["optimizer"].param_groups[0]["lr"]

    old, new = made(0.1, 10), made(0.5, 30)
    before = hyperparameters.of(old)
    rate_after(old, 10)
    assert hyperparameters.changed_entries(made(0.1, 10), before, lambda name: old[name].state_dict()) == {}
    entries = hyperparameters.changed_entries(new, before, lambda name: old[name].state_dict())
    for name, one in new.items():
        one.load_state_dict(old[name].state_dict() | entries[name])
    assert rate_after(new, 5) == pytest.approx(rate_after(made(0.5, 30), 15))


NORMALISED = """
    import os, sys, torch
    import torch.distributed as dist
    from covey import elastic

    dist.init_process_group("gloo")
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))
    model = torch.nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    optimizer = torch.optim.SGD(net.parameters(), float(sys.argv[1]))
    x = torch.tensor([[-1.0], [1.0]]) + 10 * dist.get_rank()
    for batch in elastic.State(model=model, optimizer=optimizer).batches(4, 4, epochs=int(sys.argv[2])):
        optimizer.zero_grad()
        (model(x) - 3).square().mean().backward()
        optimizer.step()
    seen = (dist.get_rank(), net[0].running_mean.item(), net(x).mean().item(), optimizer.param_groups[0]["lr"])
    os.write(1, b"rank %d: mean %.0f, output %.0f, rate %.2f\\n" % seen)
    dist.destroy_process_group()
"""


def test_a_stored_checkpoint_of_format_2_has_each_ranks_statistics_and_takes_a_new_rate(covey):
    """The script left it with two workers and the arguments `0.1 80`. Never make it anew."""
    shutil.copytree(Path(__file__).parents[2] / "stored/elastic-2", covey.folder / "out")
    words = ("launch", "--nproc-per-node=2", "--out=out", "--resume")
    assert "was 0.1 80 and is now 0.01 81" in covey(*words, covey.write("a.py", NORMALISED), 0.01, 81, status=2).stderr
    lines = sorted(covey(*words, "--force", "a.py", 0.01, 81).stdout.splitlines())
    assert lines == ["rank 0: mean 0, output 3, rate 0.01", "rank 1: mean 10, output 3, rate 0.01"]
