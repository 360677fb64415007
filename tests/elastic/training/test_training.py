"""`State` under `covey launch` on one machine."""

import hashlib
import random
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from tests.cluster import in_small_mount
from tests.elastic.course import STEPS_IN_AN_EPOCH
from tests.processes import wait_until

pytestmark = pytest.mark.services

STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize(("world", "flags"), [(2, ["--loaders=1"]), (3, ["--save-every=7"])])
def test_a_run_killed_at_random_ends_with_the_same_bytes(covey, course, reference, world, flags):
    launch, whole = ["launch", "--nproc-per-node", world, "--max-restarts=5"], reference(world, "--noisy", *flags)
    hold = "if step == 140 and attempt < 5: until('never')"
    launcher, draw = covey.start(*launch, *course.script("--noisy", *flags, each_step=hold)), random.Random(world)
    for _ in range(5):
        last = course.steps()[-1].step if course.steps() else 0
        course.kill(draw.randrange(world), after=draw.randint(1, min(25, 135 - last)))
    stderr = launcher.communicate(timeout=60)[1]
    assert "finished: 153 steps, 5 restarts, goodput" in stderr
    assert any(step % STEPS_IN_AN_EPOCH for _, step in course.starts()), "it never went on from within an epoch"
    assert course.bytes() == whole.bytes()


def test_sigterm_saves_and_another_world_size_goes_on_from_there(covey, course, unbroken):
    launcher = covey.start("launch", "--nproc-per-node=3", "--out=out", *course.script("--pause=0.01", "--loaders=1"))
    course.next(lambda step: step.step == 20)
    family = psutil.Process(launcher.pid)
    for process in family, *family.children(recursive=True):  # as Slurm does
        process.terminate()
    stderr, last = launcher.communicate(timeout=60)[1], course.steps()[-1].step
    assert (launcher.returncode, f"--resume goes on from step {last + 1}," in stderr) == (128 + signal.SIGTERM, True)
    assert "holds another run" in covey("launch", "--out=out", *course.script(), status=2).stderr

    before = len(course.steps())
    covey(
        "launch", "--nproc-per-node=2", "--out=out", "--resume", "--force", *course.script("--micro=4", "--loaders=1")
    )
    assert course.steps()[before].step == last + 1
    course.assert_close_to(unbroken)


def test_a_kill_in_mid_save_keeps_the_snapshot_before(covey, course, unbroken):
    tear = """
        if (step, attempt) == (29, 0):
            from covey.elastic.training.snapshot import SnapshotPlan
            def write(self, buffer):
                buffer[: self.size // 2] = bytes(self.size // 2)
                die()
            SnapshotPlan.write = write
    """
    covey("launch", "--max-restarts=1", *course.script("--save-every=10", "--ballast=1", each_step=tear))
    assert course.starts() == [(1, 0), (1, 20)]
    assert course.result()["ballast"].tolist() == [153]
    course.assert_close_to(unbroken)


def test_checkpoints_outlive_the_launcher_and_a_damaged_one_is_passed_over(covey, course, unbroken):
    launch, folder = ["launch", "--out=out", "--keep-checkpoints=3"], covey.folder / "out/checkpoints"
    script = course.script("--save-every=10", each_step="if step % 10 == 1 and step < 60: until(str(step))")
    launcher = covey.start(*launch, *script)
    for step in range(1, 61, 10):
        wait_until(lambda: step == 1 or list(folder.glob(f"step-{step - 1:010}-*")))  # noqa: B023
        if step < 51:
            course.open(str(step))
    wait_until(lambda: len(list(folder.iterdir())) == 3)
    launcher.kill()
    launcher.communicate()
    *_, older, newest = sorted(folder.iterdir())
    assert older.name == f"step-0000000040-{hashlib.sha256(older.read_bytes()).hexdigest()[:16]}.safetensors"
    assert load_file(older)["tally.counts"].sum() == 40 * 20
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")

    before = len(course.steps())
    stderr = covey(*launch, "--resume", "--force", *course.script()).stderr
    assert f"{newest.name} does not match its checksum" in stderr
    assert course.steps()[before].step == 40
    assert course.bytes() == unbroken.bytes()


def test_with_too_little_shared_memory_it_uses_the_disk(covey, course, unbroken):
    script = course.script("--save-every=10", "--ballast=1", each_step="if (step, attempt) == (25, 0): die()")
    stderr = covey("launch", "--shared-memory=1M", "--max-restarts=1", *script).stderr
    assert stderr.count("too little shared memory") == 1
    assert course.starts() == [(1, 0), (1, 20)]
    course.assert_close_to(unbroken)


def test_a_full_disk_does_not_stop_training_but_fails_the_job(covey, course):
    (covey.folder / "small").mkdir()
    script, prefix = course.script("--save-every=10", "--ballast=2"), in_small_mount("small", 1)
    stderr = covey("launch", "--out=small/out", *script, prefix=prefix, status=1).stderr
    assert "No space left on device; training goes on" in stderr
    assert "cannot write a checkpoint" in stderr.splitlines()[-1]
    assert course.result()["ballast"].tolist() == [153]


def test_a_save_that_finds_no_room_fails_again_and_does_not_hang(covey):
    source = """
        import torch
        from covey import elastic

        state = elastic.State(model=torch.nn.Linear(1000, 1000), save_every=1)
        for loop in range(2):
            try:
                list(state.batches(4, batch_size=2))
            except Exception as error:
                print(error)
    """
    (covey.folder / "small").mkdir()
    flags = ("--out=small/out", "--shared-memory=1M", covey.write("a.py", source))
    assert covey("launch", *flags, prefix=in_small_mount("small", 1)).stdout.count("no room for a snapshot") == 2


def test_work_at_the_end_of_an_epoch_counts_once(covey):
    source = """
        import os, torch
        from covey import elastic

        closed = torch.nn.Module()
        closed.register_buffer("epochs", torch.zeros(3))
        for batch in elastic.State(closed=closed, save_every=1).batches(10, batch_size=4, epochs=3):
            closed.epochs[batch.epoch] += batch.ends_epoch
            if (batch.step, os.environ["TORCHELASTIC_RESTART_COUNT"]) in [(2, "0"), (3, "1")]:
                raise ValueError("once")
        print(closed.epochs.tolist())
    """
    assert covey("launch", "--max-restarts=2", covey.write("a.py", source)).stdout == "[1.0, 1.0, 1.0]\n"


def test_loops_are_kept_apart_and_one_left_by_break_stays_finished(covey):
    source = """
        import os, torch
        from covey import elastic

        done = torch.nn.Module()
        done.register_buffer("steps", torch.zeros(3))
        state = elastic.State(done=done, save_every=1)
        for loop in range(3):
            for batch in state.batches(40, batch_size=4):
                if (loop, done.steps[2], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, 5, "0"):
                    raise ValueError("once")
                done.steps[loop] += 1
                if loop == 1 and done.steps[1] == 3:
                    break
        print(done.steps.tolist(), state.step)
    """
    assert covey("launch", "--max-restarts=1", covey.write("loops.py", source)).stdout == "[10.0, 3.0, 10.0] 23\n"


def test_a_stored_checkpoint_of_format_1_goes_on(covey, course, unbroken):
    """The trainee left it at step 70, with two workers. Never make it anew."""
    shutil.copytree(STORED / "elastic-1", covey.folder / "out")
    covey("launch", "--out=out", "--resume", *course.script())
    assert course.starts() == [(1, 70)]
    course.assert_close_to(unbroken)
