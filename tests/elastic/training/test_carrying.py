"""What a script has outside its State's objects when it is killed: gradients, variables, files and fetched items."""

import ast
import textwrap

import pytest

from tests.elastic import mortal

pytestmark = pytest.mark.services

SCRIPT = """
    import itertools, os, torch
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

    def accumulating(by_local=False):
        pieces, start = 0, state.epoch
        optimizer.zero_grad()
        for epoch in range(start if by_local else state.epoch, 2):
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

    def jumping_by_a_local():
        accumulating(by_local=True)

    def chunking():
        steps = state.steps(6)
        for chunk in iter(lambda: list(itertools.islice(steps, 3)), []):
            die_once("chunk", chunk[-1])
            backward(torch.randn(8, 2) * len(chunk) / 3)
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


@pytest.mark.parametrize(
    ("parts", "deaths"),
    [("accumulating", 8), ("jumping_by_a_local", 8), ("chunking", 2), ("fetching_ahead writing", 5), ("staged", 1)],
)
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

        def chunked(items):
            chunk = []
            for item in items:
                chunk.append(item)
                if len(chunk) == 2:
                    yield chunk
                    chunk = []

        def dropping(items):
            next(items)
            for item in items:
                yield item * 2

        def by_hand(_):
            steps = state.steps(4)
            next(steps)
            for _ in steps:
                optimizer.step()

        def wrapped(wrap):
            for step in wrap(state.steps(4)):
                if step or wrap is prefetched:  # a first step need not train
                    optimizer.step()

        def grouped(_):
            for _, steps in itertools.groupby(state.steps(4)):
                optimizer.step()

        def carrying(items):
            for _ in state.steps(4):
                items = iter([next(items)])

        for _ in state.steps(2): pass
        wrappers = [iter, enumerate, passed_on, chunked, dropping, lambda items: filter(None, items)]
        wrappers += [list, itertools.pairwise, prefetched]
        runs = [(wrapped, one) for one in wrappers]
        for run, given in [(by_hand, None), *runs, (grouped, None), (carrying, iter("a"))]:
            try:
                run(given)
                print("ran")
            except Exception as error:
                print(str(error)[:22])
    """
    lines = covey("launch", covey.write("a.py", source)).stdout.splitlines()
    assert lines == ["ran"] * 7 + ["the script takes items"] * 4 + ["the loop carries `item"]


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
        share, losses = torch.arange(4)[dist.get_rank() :: dist.get_world_size()], []
        for step in state.steps(4):
            share = share.flip(0)
            losses.append(model.weight.sum())
            (model.weight * (1 + dist.get_rank())).sum().backward()
            pieces += 1
            if step == 1:
                sys.exit(0)
        report(gradient=model.weight.grad.item(), pieces=pieces, share=share.tolist(), losses=len(losses))
    """
    mortal.launch(covey, source, "--out=out", workers=2, dies=False)
    reports, _ = mortal.launch(covey, source, "--out=out", "--resume", dies=False)
    assert reports == [{"gradient": (2 + 4) / 2 + 2, "pieces": 4, "share": [0, 1, 2, 3], "losses": 4}]


def test_ranks_put_back_the_files_that_they_share(covey):
    source = """
        import os, torch
        import torch.distributed as dist
        from pathlib import Path
        from covey import elastic
        from mortal import die_once, report

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        Path(f"begun anew{rank}").write_text("")
        state = elastic.State(save_every=1)
        last, before = Path(f"last{rank}"), Path(f"before{rank}")
        for epoch in range(3):
            for step in state.steps(2):
                if (epoch, step) == (2, 1):
                    die_once("training")
            with open("shared", "a") as file:
                print(epoch, state.step, file=file)
            with open(f"begun anew{rank}", "a") as file:
                file.write(str(epoch))
            if last.exists():
                os.rename(last, before)
            last.write_text(str(state.step))
            dist.barrier()
        report(shared=Path("shared").read_text().splitlines(), before=before.read_text())
    """
    reports, _ = mortal.launch(covey, source, workers=2)
    assert reports == [{"shared": ["0 2", "0 2", "1 4", "1 4", "2 6", "2 6"], "before": "4"}] * 2
    assert (covey.folder / "begun anew0").read_text() == "012"
    assert not list(covey.folder.glob(".*.covey-*"))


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


def test_enumerate_counts_on_and_what_the_state_lacks_is_refused(covey):
    source = """
        import sys, numpy as np, torch
        from torch.optim.lr_scheduler import LinearLR, SequentialLR, StepLR
        from tqdm import tqdm
        from covey import elastic
        from mortal import die_once, report

        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).requires_grad_(False).parameters(), lr=1)
        warm_up, decay, rng = LinearLR(optimizer), StepLR(optimizer, 1), np.random.default_rng(0)
        given = {"scheduler": SequentialLR(optimizer, [warm_up, decay], [2]), "rng": rng}
        state = elastic.State(counts=[], save_every=1, **{name: given[name] for name in sys.argv[1:] or given})
        for count, batch in enumerate(tqdm(state.batches(12, 2))):
            die_once(count == 4)
            state.counts.append(count)
            rng.random()
            if count > 2:
                given["scheduler"].step()
        report(counts=state.counts)
    """
    (report,), _ = mortal.launch(covey, source)
    assert report["counts"] == [0, 1, 2, 3, 4, 5]
    for given, lacking in [("scheduler", "`rng`, a Generator"), ("rng", "`warm_up`, a LinearLR")]:
        done = covey("launch", "script.py", given, status=1)
        assert f"the loop advances {lacking}" in done.stderr
