"""An elastic job that has grown gives room back to a job that waits."""

from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol.states import ExitCause
from tests.coordinator.test_schedule import World


def settled(world):
    for _ in range(4):
        world.settle()
        world.advance(1)
    world.save()
    return world


def shrinks(world):
    return [
        (job, message.split()[2], message.split()[-1]) for job, type, message in world.events if type == "shrinking"
    ]


def test_it_gives_the_fewest_nodes_keeps_its_leader_and_grows_again_only_after_a_rest():
    world = World(a=(1, 0), b=(1, 0), c=(1, 0))
    grown = world.launch(1, 3)
    assert settled(world).progress[grown].nodes() == ["a", "b", "c"]
    waiting = world.submit()
    world.advance()
    assert world.why(waiting) == f"waiting for job {grown} to make room"
    assert (settled(world).progress[grown].nodes(), world.nodes_of(waiting)) == (["a", "b"], "c")
    world.finish(waiting)
    settled(world).restart_coordinator()
    assert settled(world).nodes_of(grown) == "ab"
    world.advance(60)
    assert (settled(world).progress[grown].nodes(), world.stored[grown].attempts) == (["a", "b", "c"], 1)


def test_it_gives_the_node_that_helps_and_goes_on_only_once_that_has_delivered_its_save():
    world = World(a=(1, 1))
    grown = world.launch(1, 2)
    settled(world)
    world.nodes["b"], world.held["b"] = World(b=(1, 0)).nodes["b"], {}
    assert settled(world).progress[grown].nodes() == ["a", "b"]
    waiting = world.submit(gpus=1)
    for _ in range(5):
        world.advance(5)
        world.save()
        world.restart_coordinator()
        world.poll("a")
        world.poll("b")
        world.advance()
        world.save()
    assert (world.progress[grown].nodes(), world.stored[waiting].state) == (["a", "b"], "queued")
    world.exit("a", *world.held["a"], ExitCause.STOPPED)
    assert (settled(world).progress[grown].nodes(), shrinks(world)) == (["b"], [(grown, "a", waiting)])


def test_it_keeps_its_nodes_from_a_lower_priority_and_from_a_job_that_they_would_not_start():
    world = World(a=(1, 0), b=(1, 0), c=(1, 0))
    grown = world.launch(2, 3)
    settled(world)
    world.submit(priority=-1)
    world.submit(workers=1, priority=9)
    assert (settled(world).nodes_of(grown), shrinks(world)) == ("abc", [])


def test_it_shrinks_before_a_spot_job_is_preempted_and_not_below_the_nodes_that_answer():
    for offline, states in (("", ["running"] * 3), ("c", ["queued", "running", "running"])):
        world = World(a=(1, 0), b=(1, 0), c=(1, 0))
        world.submit(strategy="spot")
        world.launch(1, 2)
        settled(world)
        for name in offline:
            world.nodes[name] = world.nodes[name].model_copy(update={"online": False})
        world.submit()
        assert world.states() == states


def test_jobs_that_share_nodes_leave_the_same_one():
    world = World(a=(2, 0), b=(2, 0))
    world.launch(1, 2)
    world.launch(1, 2)
    settled(world)
    waiting = world.submit(cpu=2)
    assert len(settled(world).nodes_of(waiting)) == 1


SIZES = st.tuples(st.sampled_from([1, 2, 2, 4]), st.sampled_from([0, 0, 1]))
PRIORITIES = st.integers(0, 1)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    sizes=st.lists(SIZES, min_size=2, max_size=5),
    elastic=st.lists(st.tuples(st.integers(1, 2), st.integers(1, 2), PRIORITIES), min_size=1, max_size=2),
    waiting=st.lists(st.tuples(st.integers(1, 2), st.integers(0, 2), st.integers(0, 1), PRIORITIES), max_size=3),
    crashes=st.lists(st.booleans(), min_size=4, max_size=4),
    come_together=st.booleans(),
)
def test_each_shrink_starts_a_job_that_may_take_the_room_and_then_all_is_still(
    sizes, elastic, waiting, crashes, come_together
):
    world = World(**dict(zip("abcde", sizes, strict=False)))
    for least, cpu, priority in elastic:
        world.launch(least, 5, cpu, priority=priority)
        settled(world)
    for cpu, workers, gpus, priority in waiting:
        world.submit(cpu, workers, gpus, priority=priority)
        if come_together:
            continue
        for is_saved in crashes:
            world.advance()
            if is_saved:
                world.save()
                world.poll("b")
            world.restart_coordinator()
        settled(world)
    settled(world)
    for _ in range(3):
        world.advance(61)
        settled(world)
    for job, _, to in shrinks(world):
        assert world.stored[to].state == "running"
        assert world.stored[to].scheduling.priority >= world.stored[job].scheduling.priority
        assert len(world.progress[job].nodes()) == len(world.nodes_of(job)) >= world.stored[job].spec.min_nodes
    assert all(job.attempts <= 1 for job in world.stored.values())
    given_back = [(job, node) for job, node, _ in shrinks(world)]
    assert len(given_back) == len(set(given_back))
    before = len(world.events)
    world.advance(61)
    assert len(settled(world).events) == before


def test_it_gives_just_enough_to_a_job_whose_replicas_are_unlike():
    world = World(a=(2, 0), b=(2, 0), c=(2, 0), d=(2, 0))
    grown = world.launch(1, 4, cpu=2)
    settled(world)
    program = {"type": "script", "code": "0" * 64, "entry": "a.py"}
    pools = {"primary": {"cpu": 2}, "worker": {"cpu": 1, "replicas": 2}}
    waiting = world.admit({"kind": "custom", "program": program, "pools": pools}, {})
    assert (settled(world).nodes_of(grown), world.nodes_of(waiting)) == ("ab", "cd")
