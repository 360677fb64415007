"""Loops that a script leaves before their end, and what a resume makes of them."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load, load_file

from covey.elastic.launcher.workers.last_save import may_save
from tests.elastic.course import TALLY

COUNTER = """
    import os, signal, sys, time, torch
    from covey import elastic

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = elastic.State(model=model, optimizer=optimizer, save_every=4)

    def train():
        model.weight.grad = -torch.ones(1, 1)
        optimizer.step()
"""


def launch(covey, loop, *flags, **options):
    return covey("launch", "--out=out", *flags, covey.write("a.py", COUNTER + loop), **options)


def saved(covey):
    """The newest checkpoint's step, and how many steps its weight has had."""
    path = max(covey.folder.glob("out/checkpoints/step-*"))
    return int(path.name.split("-")[1]), load_file(path)["model.weight"].item()


@given(st.lists(st.none() | st.lists(st.integers(0, 1), min_size=2, max_size=2), max_size=3))
def test_ranks_save_as_they_exit_only_if_all_wait_at_one_place(places):
    verdict = may_save(dict(enumerate(places)), world=3)
    assert (verdict is True) == (len(places) == 3 and None not in places and len(set(map(str, places))) == 1)
    if len(places) == 3 and any(places):
        assert verdict is not None, "nobody is left waiting"


def passed_on(batches):
    for batch in batches:  # noqa: UP028  as a progress bar does it
        yield batch


@pytest.mark.services
@pytest.mark.parametrize("wrap", [iter, enumerate, passed_on])
@pytest.mark.parametrize("how", ["break", "return", "islice", "raise", "call", "with", "finally"])
def test_an_exception_is_told_from_other_ways_out(how, wrap):
    from covey.elastic.training.loop.leaving import StepIterator, exception_in_flight

    def steps():
        try:
            yield from range(9)
        finally:
            seen.append(bool(exception_in_flight()))

    seen, kept = [], []
    generator = steps()
    held = StepIterator(generator, on_leave=generator.close)

    def loop():
        for _ in islice(wrap(held), 2):
            try:
                raise KeyError("an earlier one, which the script has caught and kept")
            except KeyError as error:
                kept.append(error)
            if how == "break":
                break
            if how == "return":
                return
            if how == "raise":
                raise ZeroDivisionError
            if how == "call":
                divmod(1, 0)
            with nullcontext():
                divmod(1, how != "with")
            try:
                divmod(1, how != "finally")
            finally:
                kept.append(None)

    with suppress(ZeroDivisionError):
        loop()
    assert seen == [how not in ("break", "return", "islice")]


@pytest.mark.services
def test_break_saves_each_ranks_last_step_and_only_force_goes_on_from_it(covey):
    def run(workers, *words, **options):
        flags = ("--out=out", "--resume", "--max-restarts=1", f"--nproc-per-node={workers}")
        return covey("launch", *flags, *words, **options)

    script = covey.write("a.py", TALLY + "    if rank:\n        os._exit(0)\n")
    totals = ["rank 0: step 7, total 7", "rank 1: step 7, total 700"]
    first = run(2, script, "--die-at=4", "--until=7")
    assert (sorted(first.stdout.splitlines()), "finished: 7 steps, 1 restart" in first.stderr) == (totals, True)
    again = run(2, script, "--until", 7, "--die-at", 4)
    assert (sorted(again.stdout.splitlines()), "had left its loop at step 7" in again.stderr) == (totals, True)
    assert "--until was 7 and is now 9" in run(2, script, "--die-at=4", "--until=9", status=2).stderr
    assert "values of its own in tally" in run(1, script, "--die-at=4", "--until=7", status=1).stderr
    more = run(3, "--force", script, "--until=9").stdout.splitlines()
    assert sorted(more) == ["rank 0: step 9, total 9", "rank 1: step 9, total 900", "rank 2: step 9, total 20000"]


@pytest.mark.services
def test_exit_in_a_loop_is_a_pause_and_a_batch_that_was_not_trained_on_is_not_counted(covey):
    loop = """
    for batch in state.batches(10, batch_size=1):
        if batch.step == int(os.environ["PAUSE_AT"]):
            (sys.exit if batch.step == 5 else os._exit)(0)
        train()
        if batch.step == 8:
            break
    os._exit(0)
    """
    for pause_at, steps in ((5, 5), (7, 7), (-1, 9)):
        launch(covey, loop, f"--env=PAUSE_AT={pause_at}", "--resume")
        assert saved(covey) == (steps, steps)


@pytest.mark.services
@pytest.mark.parametrize(
    "interruption", ["signal.raise_signal(signal.SIGALRM)", "threading.Thread(target=os._exit, args=[0]).start()"]
)
def test_an_exit_that_interrupts_a_step_does_not_save_half_of_it(covey, interruption):
    loop = f"""
    import threading
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    for batch in state.batches(10, batch_size=1):
        train()
        if batch.step == 5:
            {interruption}
            time.sleep(60)
        train()
    """
    launch(covey, loop)
    assert saved(covey) == (4, 8)


@pytest.mark.services
def test_the_next_loop_saves_a_break_but_not_a_failure_even_if_it_is_caught(covey):
    loop = """
    bar = state.batches(10, batch_size=1)
    for batch in bar:
        train()
        if batch.step == 1:
            break
    try:
        for batch in state.batches(10, batch_size=1):
            train()
            raise ValueError("in mid-step")
    except ValueError:
        pass
    """
    launch(covey, loop)
    assert saved(covey) == (2, 2)


@pytest.mark.services
def test_a_break_that_a_signal_has_asked_for_is_a_pause(covey):
    loop = """
    warned = []
    signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))
    for batch in state.batches(10, batch_size=1):
        train()
        if batch.step == 5:
            print("waiting")
            while not warned:
                time.sleep(0.01)
        if warned:
            break
    """
    launcher = covey.start("launch", "--out=out", covey.write("a.py", COUNTER + loop))
    assert launcher.stdout.readline() == "waiting\n"
    launcher.send_signal(signal.SIGUSR1)
    assert (launcher.wait(60), saved(covey)) == (0, (6, 6))
    launch(covey, loop, "--resume")
    assert saved(covey) == (10, 10)


@pytest.mark.services
def test_a_break_is_not_saved_if_a_rank_then_fails(covey):
    source = TALLY + "    raise SystemExit(rank)\n"
    covey("launch", "--nproc-per-node=2", "--out=out", covey.write("a.py", source), "--until=5", status=1)
    assert [path.name[:15] for path in covey.folder.glob("out/checkpoints/*")] == ["step-0000000003"]


@pytest.mark.services
def test_the_store_carries_more_than_fits_in_one_of_its_values():
    import torch

    from covey.elastic.training.snapshot import SnapshotPlan
    from covey.elastic.training.world import StoreCollectives

    store = torch.distributed.HashStore()
    plans = [SnapshotPlan({"own": torch.full([3_000_000 * rank], 7.0)}) for rank in range(2)]

    def take_part(rank):
        world = StoreCollectives(store, rank, 2)
        result = world.greatest([rank, -rank]), world.collected(plans[rank], receivers=[0])
        world.close()
        return result

    with ThreadPoolExecutor(2) as threads:
        (greatest, parts), other = threads.map(take_part, range(2))
    assert (greatest, other) == ([1, 0], ([1, 0], []))
    assert [load(part.numpy().tobytes())["own"].sum(dtype=float) for part in parts] == [0, 21_000_000]
