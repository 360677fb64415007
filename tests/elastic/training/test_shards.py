import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import elastic
from covey.core.errors import UsageError
from covey.elastic.launcher.storage.queues import ShardQueues

WORKER = """
    import os, sys, time
    from covey import elastic

    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for shard in elastic.shards(60):
        exec(sys.argv[1])
        os.write(1, f"{rank} {shard}\\n".encode())
"""


def work(covey, each, *flags, **options):
    done = covey("launch", "--nproc-per-node=2", *flags, covey.write("work.py", WORKER), each, **options)
    return [tuple(map(int, line.split())) for line in done.stdout.splitlines()], done.stderr


def test_a_fast_worker_takes_more(covey):
    done, _ = work(covey, "time.sleep(0.005 if rank else 0.2)")
    assert sorted(shard for _, shard in done) == list(range(60))
    assert sum(rank for rank, _ in done) > 40


def test_a_dead_workers_shard_goes_back(covey):
    done, stderr = work(covey, "time.sleep(0.005); (shard, attempt) == (30, 0) and os._exit(1)", "--max-restarts=1")
    counts = Counter(shard for _, shard in done)
    assert (sorted(counts), counts[30], "1 restart" in stderr) == (list(range(60)), 1, True)
    assert len(done) <= 61, "only the one in the other worker's hands may be done twice"


def test_resume_does_what_is_left(covey):
    first, _ = work(covey, "assert shard != 30; time.sleep(0.005)", "--out=out", status=1)
    assert "other arguments" in work(covey, "pass", "--out=out", "--resume", status=2)[1]
    rest, _ = work(covey, "pass", "--out=out", "--resume", "--force")
    assert {shard for _, shard in first + rest} == set(range(60))
    assert len(first + rest) <= 61


@pytest.mark.parametrize("sample", ["shards-1", "shards-2"])
def test_a_stored_queue_goes_on(covey, sample):
    """`work` left it, with shard 30 and those from 40 on still to do. Never make it anew."""
    shutil.copytree(Path(__file__).parents[2] / "stored" / sample, covey.folder / "out")
    assert sorted(shard for _, shard in work(covey, "pass", "--out=out", "--resume")[0]) == [30, *range(40, 60)]


@pytest.mark.parametrize(
    ("trouble", "cause", "stack"),
    [("time.sleep(60)", "the workers hung: no step for", "is at:"), ("os.kill(0, 19)", "froze", "was frozen at:")],
)
def test_a_stuck_worker_shows_its_stack_and_is_restarted(covey, trouble, cause, stack):
    done, stderr = work(covey, f"(shard, attempt) == (30, 0) and {trouble}", "--max-restarts=1", "--hang-timeout=2")
    assert {shard for _, shard in done} == set(range(60))
    assert cause in stderr
    assert 'work.py", line 7' in stderr.partition(stack)[2]


def test_with_no_launcher_the_ranks_take_turns(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(elastic.shards(list("abcdefg"), size=2)) == [["c", "d"], ["g"]]
    with pytest.raises(UsageError, match="takes a length"):
        elastic.shards("data/*.csv")


@given(st.integers(0, 30), st.lists(st.tuples(st.sampled_from(["take", "finish", "crash"]), st.integers(0, 9))))
def test_whichever_copy_leads_each_shard_is_finished_once(count, moves):
    leader, in_hand, finished = ShardQueues(), [], []
    leader.finish(0, count, None)
    for move, which in moves:
        shard = leader.take(0) if move == "take" else None
        if shard is not None:
            in_hand.append(shard)
        elif move == "finish" and in_hand:
            finished.append(in_hand.pop(which % len(in_hand)))
            leader.finish(0, count, finished[-1])
        elif move == "crash":
            dump, leader, in_hand = leader.dump(), ShardQueues(), []
            leader.merge(dump)
    leader.take_back()
    assert sorted([*finished, *iter(lambda: leader.take(0), None)]) == list(range(count))
