"""What a script has outside its State's objects when it is killed: gradients, variables, files and fetched items."""

import ast
import textwrap

import pytest

from tests.elastic import mortal

pytestmark = pytest.mark.services

SCRIPT = """
    import os, torch
    from pathlib import Path
    from safetensors.torch import save_file
    from covey import elastic
    from mortal import die_once, report

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    state = elastic.State(model=model, optimizer=optimizer, stage=0, epoch=0, save_every=1)
    out = Path(os.environ["FILES"])
    out.mkdir(exist_ok=True)

    def backward(x):
        loss = (model(x)[:, 0] - x.sum(1)).square().mean()
        loss.backward()
        return loss.item()

    def update():
        optimizer.step()
        optimizer.zero_grad()

    def accumulating():
        pieces = 0
        optimizer.zero_grad()
        for epoch in range(state.epoch, 2):
            for step in state.steps(9):
                die_once("piece", epoch, step == 0)
                backward(torch.randn(8, 2) / 2)
                pieces += 1
                if pieces % 3 == 0:
                    update()
                if step == 3:
                    break
            for step in state.steps(1):
                die_once("evaluating", epoch)
            state.epoch = epoch + 1
            state.save()
            die_once("saved", epoch)
        update()

    def fetching_ahead():
        x, losses = torch.randn(8, 2), []
        for step in state.steps(4):
            losses.append(backward(x))
            update()
            x = torch.randn(8, 2)
            die_once("fetched", step > 1)
        return losses

    def writing():
        history = []
        for epoch in range(3):
            for step in state.steps(2):
                backward(torch.randn(8, 2))
                update()
                if (epoch, step) == (2, 1):
                    die_once("writing")
            history.append(model.bias.item())
            torch.save(model.bias, out / f"{epoch}.pt")
            save_file(model.state_dict(), out / "partial")
            os.replace(out / "partial", out / f"{epoch}.renamed")
            save_file(model.state_dict(), out / f"{epoch}.safetensors")
            with open(out / "results.csv", "a") as file:
                print(history[-1], file=file)
            if Path("deaths/writing").exists():
                die_once("catching up")
        for step in state.steps(2):
            if step:
                die_once("a later loop")
        return history

    def staged():
        stages, start = [{"scale": scale} for scale in (0.5, 1, 0.7)], state.stage
        for stage in stages[start:]:
            for step in state.steps(2):
                backward(torch.randn(8, 2) * stage["scale"])
                update()
                if (state.stage, step) == (1, 1):
                    die_once("stage")
            state.stage += 1

    results = [globals()[name]() for name in os.environ["PARTS"].split()]
    files = {one.name: one.read_bytes().hex() for one in out.iterdir()}
    report(results=results, files=files, weights=model.weight[0].tolist())
"""


@pytest.mark.parametrize(("parts", "deaths"), [("accumulating", 8), ("fetching_ahead writing", 5), ("staged", 1)])
def test_a_killed_script_ends_as_an_unbroken_one_does(covey, parts, deaths):
    (unbroken,), _ = mortal.launch(covey, SCRIPT, dies=False, env={"PARTS": parts, "FILES": "unbroken"})
    (killed,), _ = mortal.launch(covey, SCRIPT, env={"PARTS": parts, "FILES": "killed"})
    assert len(list(covey.folder.glob("deaths/*"))) == deaths
    assert killed == unbroken
    assert sum(killed["weights"]) > 0.8, "they begin at a sum of 0.37, on their way to 2"


def test_what_a_restart_could_not_bring_back_is_refused(covey):
    source = """
        import itertools, threading, torch
        from covey import elastic

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        state = elastic.State(model=model, optimizer=optimizer)

        def prefetched(items):
            held = next(items)
            for item in items:
                yield held
                held = item
            yield held

        def passed_on(items):
            yield from items

        def wrapped(wrap):
            for step in wrap(state.steps(4)):
                if step:  # a first step need not train
                    optimizer.step()

        def grouped(_):
            for _, steps in itertools.groupby(state.steps(4)):
                optimizer.step()

        def carrying(items):
            for _ in state.steps(4):
                items = iter([next(items)])

        for _ in state.steps(2): pass
        wrappers = [iter, enumerate, passed_on, list, itertools.pairwise, prefetched]
        for run, given in [*((wrapped, one) for one in wrappers), (grouped, None), (carrying, iter("a"))]:
            try:
                run(given)
                print("ran")
            except Exception as error:
                print(str(error)[:22])
    """
    lines = covey("launch", covey.write("a.py", source)).stdout.splitlines()
    assert lines == ["ran"] * 3 + ["the script takes items"] * 4 + ["the loop carries `item"]


def test_a_resize_gives_each_rank_the_mean_of_the_pending_gradients(covey):
    source = """
        import sys, torch
        import torch.distributed as dist
        from covey import elastic
        from mortal import report

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model, pieces = torch.nn.Linear(1, 1, bias=False), 0
        state = elastic.State(model=model, optimizer=torch.optim.SGD(model.parameters()))
        for step in state.steps(4):
            (model.weight * (1 + dist.get_rank())).sum().backward()
            pieces += 1
            if step == 1:
                sys.exit(0)
        report(gradient=model.weight.grad.item(), pieces=pieces)
    """
    mortal.launch(covey, source, "--out=out", workers=2, dies=False)
    reports, _ = mortal.launch(covey, source, "--out=out", "--resume", dies=False)
    assert reports == [{"gradient": (2 + 4) / 2 + 2, "pieces": 4}]


def test_a_loop_carries_what_it_may_read_before_it_sets_it():
    from covey.elastic.training.loop import dataflow

    source = """
        for step in steps:
            loss = model(x)
            if loss < best:
                best, at = loss, step
            for group in groups:
                group["lr"] = [rate for rate in rates]
            total += loss
            history["loss"].append(loss)
            x = fetch()
        print(at, loss)
    """
    module = ast.parse(textwrap.dedent(source))
    assert dataflow.carried_by([module, module.body[0]]) == ({"x", "best", "at"}, {"total", "history"})
    assert dataflow.always_carried_by(module.body[0]) == {"x", "best"}
