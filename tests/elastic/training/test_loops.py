"""Plain values, `state.steps`, `state.save`, and the ways in which scripts count their epochs."""

import runpy
import textwrap

import pytest

from covey.core.errors import UsageError
from tests.elastic import mortal

pytestmark = pytest.mark.services

START = """
import torch
from covey import elastic
from mortal import die_once, report

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
rates = []
state = elastic.State(
    model=model, optimizer=optimizer, scheduler=scheduler, rates=rates, draws=[], epoch=0, best=None, save_every=1
)

def train(*point):
    optimizer.zero_grad()
    (model(torch.zeros(1)) - 3).square().sum().backward()
    optimizer.step()
    rates.append(scheduler.get_last_lr()[0])
    state.draws.append(torch.rand(1).item())
    die_once(*point)
"""
END = """
report(rates=rates, draws=state.draws, step=state.step, bias=model.bias.item())
"""
STYLES = {
    "from 0": """
        for epoch in range(3):
            for step in state.steps(2):
                train(epoch, step)
            scheduler.step()
            die_once(epoch, "end")
    """,
    "from the saved epoch": """
        for state.epoch in range(state.epoch, 3):
            for step in state.steps(2):
                train(state.epoch, step)
            scheduler.step()
            die_once(state.epoch, "end")
    """,
    "from the saved epoch, with saves": """
        for epoch in range(state.epoch, 3):
            for step in state.steps(2):
                train(epoch, step)
            scheduler.step()
            state.epoch = epoch + 1
            die_once(epoch, "unsaved")
            state.save()
            die_once(epoch, "saved")
    """,
    "over the names that are left": """
        for name in "abc"[state.epoch :]:
            for step in state.steps(2):
                train(name, step)
            scheduler.step()
            state.epoch += 1
    """,
    "while": """
        while state.epoch < 3:
            for step in state.steps(2):
                train(state.epoch, step)
            scheduler.step()
            state.epoch += 1
    """,
    "with a save that is not made again": """
        for epoch in range(3):
            for step in state.steps(2):
                train(epoch, step)
            if state.best is None or epoch > state.best:
                state.best = epoch
                state.save()
            scheduler.step()
            die_once(epoch, "end")
    """,
    "with saves in steps": """
        for step in state.steps(6):
            train(step, "unsaved")
            if step % 2:
                scheduler.step()
            state.save()
            die_once(step, "saved")
    """,
    "with no loop of the State's": """
        while state.step < 6:
            step = state.step
            train(step, "unsaved")
            if step % 2:
                scheduler.step()
            state.save()
            die_once(step, "saved")
    """,
}


@pytest.mark.parametrize("style", STYLES)
def test_a_script_that_is_killed_everywhere_trains_each_step_once(covey, style):
    import torch

    (report,), said = mortal.launch(covey, START + textwrap.dedent(STYLES[style]) + END)
    torch.manual_seed(0)
    bias, rates = torch.nn.Linear(1, 1).bias.item(), [0.25, 0.25, 0.125, 0.125, 0.0625, 0.0625]
    for rate in rates:
        bias -= rate * 2 * (bias - 3)
    assert report == {
        "rates": rates,
        "draws": [torch.rand(1).item() for _ in rates],
        "step": 6,
        "bias": pytest.approx(bias),
    }
    assert "restart 6 of" in said


def test_a_script_that_jumps_past_an_unfinished_loop_is_refused(covey):
    loop = """
        for epoch in range(state.epoch, 3):
            state.epoch = epoch + 1
            for step in state.steps(2):
                train(step == 1)
    """
    reports, said = mortal.launch(covey, START + textwrap.dedent(loop) + END, status=1)
    assert (reports, "has not come back to the loop" in said) == ([], True)


USUAL = """
    import torch
    from torch.utils.data import DataLoader
    from covey import elastic
    from mortal import die_once, report

    def main():
        model = torch.nn.Embedding(8, 1, _weight=torch.zeros(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        loader = DataLoader(range(8), shuffle=True, generator=torch.Generator().manual_seed(0))
        state = elastic.State(model=model, optimizer=optimizer, epoch=0, lasts=[], save_every=1)
        for epoch in range(state.epoch, 3):
            for number, samples in enumerate(state.loader(loader)):
                last = samples.sum()
                (-model(samples).sum()).backward()
                if number in (1, 4, 7):
                    optimizer.step()
                    optimizer.zero_grad()
                if number in (3, 6):
                    state.save()  # which has to wait for the update
                    die_once(epoch, number)
            die_once(epoch, "end")
            state.lasts.append(last.item())
            state.epoch += 1
            state.save()
        report(weights=model.weight.flatten().tolist(), lasts=state.lasts)

    main()
"""


def test_accumulated_gradients_a_loaders_generator_and_a_loops_last_number_outlast_restarts(covey):
    import torch

    (report,), said = mortal.launch(covey, USUAL)
    loader = torch.utils.data.DataLoader(range(8), shuffle=True, generator=torch.Generator().manual_seed(0))
    assert report == {"weights": [3] * 8, "lasts": [list(loader)[-1].item() for _ in range(3)]}
    assert "restart 9 of" in said


def test_a_loop_that_is_run_a_second_time_is_refused():
    from covey import elastic

    steps = elastic.State().steps(2)
    assert list(steps) == [0, 1]
    with pytest.raises(UsageError, match="has been run to its end"):
        iter(steps)


def test_a_variable_that_is_set_in_place_of_a_plain_value_is_found(tmp_path):
    from covey.elastic.training.loop.call_sites import rebound_arguments

    source = """
        def main(best=0, losses=(), epoch=0, size=0):
            state = dict(best=best, losses=losses, epoch=epoch, size=size, found=rebound_arguments(NAMES))
            size = 2
            for _ in range(0):
                best, epoch = min(best, 1), 1
                losses += [1]
                state.epoch = epoch
            return state["found"]
    """
    (tmp_path / "a.py").write_text(textwrap.dedent(source))
    names = {"rebound_arguments": rebound_arguments, "NAMES": ["best", "losses", "epoch", "size"]}
    main = runpy.run_path(str(tmp_path / "a.py"), names)["main"]
    assert main() == ["best"]


def test_a_count_that_a_restart_could_not_wind_on_must_not_decide_the_updates():
    from tqdm import tqdm

    from covey.elastic.training.loop.enumerating import CountedItems

    def progress_bar(items):
        yield from items

    assert list(progress_bar(enumerate(CountedItems(iter("ab"), 3), 1))) == [(4, "a"), (5, "b")]
    assert list(enumerate(tqdm(CountedItems(iter("ab"), 3)))) == [(3, "a"), (4, "b")]
    step = 3
    for count, _ in enumerate(CountedItems(iter("a"), step), step):
        assert count == 3

    def train(optimizer):
        for number, _ in enumerate(progress_bar(CountedItems(iter("ab"), 0))):
            if number % 2:
                optimizer.step()

    with pytest.raises(UsageError, match="put `enumerate` right around"):
        train(None)


def test_plain_values_are_attributes_and_nothing_else_can_be_set():
    import torch

    from covey import elastic

    model = torch.nn.Linear(1, 1)
    state = elastic.State(model=model, best=float("inf"), losses=[])
    state.best = min(state.best, 0.5)
    assert (state.best, state.losses, state.model, list(state.steps(3)), state.step) == (0.5, [], model, [0, 1, 2], 3)
    with pytest.raises(UsageError, match=r"make it with State\(\.\.\., epoch=\.\.\.\)"):
        state.epoch = 1
    with pytest.raises(UsageError, match=r"state\.model cannot be set"):
        state.model = model
    with pytest.raises(UsageError, match="cannot save best, a object"):
        state.best = object()
    with pytest.raises(UsageError, match="cannot be called step"):
        elastic.State(step=0)


DIFFERING = """
    import os, torch
    import torch.distributed as dist
    from covey import elastic
    from mortal import report

    dist.init_process_group("gloo")
    rank, mistake = dist.get_rank(), os.environ.get("MISTAKE")
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.weight, rank), torch.nn.init.zeros_(model.bias)
    rules = {"seen": lambda counts, rank, size: 0 if rank else sum(counts)}
    if mistake != "no rule":
        rules["model"] = lambda states, rank, size: states[-1]
    state = elastic.State(model=model, seen=0, mine={"same": 0, "sum": torch.zeros(1)}, on_resize=rules)
    for _ in state.steps(3 + rank * (mistake == "count")):
        state.seen += 1 + rank
        state.mine["same"] += 1
        state.mine["sum"] += 1 + rank
    if mistake == "save" and rank == 0:
        state.save()
    report(seen=state.seen, same=state.mine["same"], sum=state.mine["sum"].item(), weight=model.weight.item())
    dist.destroy_process_group()
"""


def test_a_new_rank_gets_no_other_ranks_values_unless_the_script_says_how(covey):
    def run(workers, mistake="", status=0):
        options = {"workers": workers, "dies": False, "env": {"MISTAKE": mistake}, "status": status}
        return mortal.launch(covey, DIFFERING, "--out=out", "--resume", **options)

    assert "state.steps: the number of steps is 3 on rank 0, and 4 on rank 1" in run(2, "count", 1)[1]
    assert "every rank has to call state.save(); take it out of `if mistake" in run(2, "save", 1)[1]
    assert "the weights in model differ among the ranks" in run(3, "no rule", 1)[1]
    assert "those of the ranks that are gone would be lost" in run(1, "no rule", 1)[1]
    assert run(3)[0] == [
        {"seen": 9, "same": 3, "sum": 3, "weight": 1},
        {"seen": 0, "same": 3, "sum": 6, "weight": 1},
        {"seen": 0, "same": 3, "sum": 0, "weight": 1},
    ]
