"""Scripts as users bring them: torchrun's own, the manual's, and ones that go wrong."""

import re

import pytest

from tests.elastic.course import launcher_timeouts

pytestmark = pytest.mark.services

PLAIN = """
    import os, time
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(100):
        if (step, dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (50, 1, "0"):
            time.sleep(600)
        x = torch.randn(32, 1)
        optimizer.zero_grad()
        (model(x) - 3 * x).square().mean().backward()
        optimizer.step()
    os.write(1, b"%.2f\\n" % model.module.weight.item())
    dist.destroy_process_group()
"""


def test_a_plain_torchrun_script_that_hangs_shows_its_stacks_and_is_restarted(covey):
    done = covey("launch", "--nproc_per_node=2", "--max_restarts=1", "--hang-timeout=3", covey.write("a.py", PLAIN))
    assert done.stdout == "3.00\n3.00\n"
    assert re.search(r'rank 0 is at:.*in backward.*rank 1 is at:.*a.py", line 11', done.stderr, re.S)
    assert "hread 0x" not in done.stderr  # reading all threads might crash it before it has saved on SIGTERM
    assert re.search(r"the workers hung: no step for .*; restart 1 of 1", done.stderr)


def test_a_straggler_is_named_and_a_frozen_worker_is_replaced(covey, course, unbroken):
    trouble = """
        if attempt == 0:
            time.sleep(0.03 * rank)
            if (step, rank) == (148, 0):
                os.kill(os.getpid(), signal.SIGSTOP)
    """
    launch = ["launch", "--nproc-per-node=2", "--max-restarts=1", "--hang-timeout=3"]
    script = course.script("--save-every=10", each_step=trouble)  # the restart has too few steps left to be judged
    stderr = covey(*launch, *script, env=launcher_timeouts(straggler_window=2)).stderr
    assert re.findall(r"rank (\d) is a straggler", stderr) == ["1"]
    assert "rank 0 froze, stopped by a signal; restart 1 of 1" in stderr
    course.assert_close_to(unbroken)


def test_bad_arguments_are_refused_by_name(covey):
    refusals = {
        "elastic.State(step=3)": "cannot be called step",
        "elastic.State(save_every='100')": 'such as "100s"',
        "elastic.State(save_every=0)": "save_every must be a whole number, 1 or more",
        "elastic.State(own=Own())": "cannot save own.call, a builtin_function",
        "(state := elastic.State()).batches(10, batch_size=2.5)": "batch_size must be a whole number",
        "state.batches(torch.utils.data.DataLoader([1]), 1)": "give its .dataset",
        "state.batches([], 1)": "0 samples",
        "state.batches(3, 4, drop_last=True)": "no batch with drop_last",
        "[state.batches(1, 1) for _ in state.batches(2, 1)]": "begun inside another",
        "elastic.State()": "has one elastic.State",
    }
    source = f"""
        import torch
        from covey import elastic

        class Own:
            state_dict = load_state_dict = lambda self: {{"call": print}}

        for call in {list(refusals)}:
            try:
                exec(call)
            except Exception as error:
                print(error)
    """
    lines = covey("launch", covey.write("a.py", source)).stdout.splitlines()
    for line, expected in zip(lines, refusals.values(), strict=True):
        assert expected in line
