import pytest

from covey.elastic.launcher.goodput import GoodputTracker
from covey.elastic.launcher.health import HealthMonitor
from covey.protocol.training import TrainingRecord


def counters(steps, worked=0.0, waited=0.0, watched=1):
    return [watched, steps, steps, 10 * steps, worked, waited]


def hangs_after(health, *, busy=False, frozen=False, watched=1):
    """The seconds without a step that it puts up with."""
    for now in range(4000):
        health.hear(0, counters(1, watched=watched), frozen, False, now)
        if busy:
            health.note_busy(now)
        if health.hang(now):
            return now
    return None


@pytest.mark.parametrize(
    ("timeout", "longest_pause", "worker", "seconds"),
    [
        (None, 1, {}, 600),
        (None, 200, {}, 1000),
        (None, 1, {"busy": True}, 1800),
        (None, 500, {"busy": True}, 2500),
        (None, 500, {"frozen": True}, 10),
        (None, 1, {"watched": 0}, None),
        (7, 500, {"busy": True}, 7),
        (0, 1, {"frozen": True}, None),
    ],
)
def test_how_long_a_hang_takes(timeout, longest_pause, worker, seconds):
    assert hangs_after(HealthMonitor(timeout, longest_pause), **worker) == seconds


def test_an_evaluation_that_ended_makes_room_for_longer_ones():
    health = HealthMonitor(None, 0)
    for now, steps in [(0, 1), (1, 2), (201, 3)]:
        health.hear(0, counters(steps), False, False, now)
    assert (health.hang(1200), health.hang(1201)) == (None, "the workers hung: no step for 16m40s")


def test_the_straggler_is_the_rank_that_the_others_wait_for_and_is_named_once():
    health, found = HealthMonitor(None, 0), []
    for second in range(1, 30):
        for rank, waited in enumerate([0.6, 0.55, 0.0]):
            health.hear(rank, counters(10 * second, second, waited * second), False, False, second)
        found += health.stragglers()
    assert found == [(2, "is a straggler: 100.0 ms a step, where 45.0 is usual")]


def test_goodput_leaves_out_a_restart_and_the_steps_that_were_lost():
    record = TrainingRecord()
    GoodputTracker(record, 1, 1, 0, now=100).update([counters(40, worked=40)], now=150)  # after 10 s of setting up
    assert record.goodput == 1
    GoodputTracker(record, 1, 1, 30, now=155).update([[1, 50, 80, 500, 50, 0]], now=210)
    assert (record.step, record.goodput) == (80, 0.8)
