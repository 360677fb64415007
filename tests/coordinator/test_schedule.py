"""The schedule, with nodes that obey the assignments as real ones do, and a store that a crash falls back on."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from covey.coordinator.scheduling.assignments import ReplicaAssignments
from covey.coordinator.scheduling.packing import Resources, pack
from covey.coordinator.scheduling.progress import JobProgress, Reopening
from covey.coordinator.scheduling.reopening import reopened
from covey.coordinator.scheduling.schedule import Now, Schedule
from covey.protocol.messages import JobInfo, Node
from covey.protocol.replicas import Address, LauncherReport, ReplicaExit
from covey.protocol.states import UNFINISHED, ExitCause, JobState, PromotionStage
from covey.protocol.training import Throughput, TrainingRecord

ADDRESS = Address(host="here", port=1)


class World:
    def __init__(self, **sizes):
        self.nodes = {
            name: Node(
                name=name,
                online=True,
                trouble=None,
                joined=0,
                token="t",
                accept=["custom", "elastic"],
                capacity={"cpu": cpu, "memory": 8 << 30, "gpus": list("abcd"[:gpus]), "accelerator": "nvidia"},
            )
            for name, (cpu, gpus) in sizes.items()
        }
        self.time, self.stored, self.progress = 1e9, {}, {}
        self.heard = dict.fromkeys(sizes, self.time)
        self.held = {name: {} for name in sizes}  # the assignments of each node's replicas
        self.halting, self.running, self.starts = set(), set(), Counter()
        self.events = []
        self.busy = set()  # the workers that have more to do when their primary has finished
        self.restart_coordinator()

    @property
    def now(self):
        return Now(self.time, self.time)

    def restart_coordinator(self):
        self.schedule, self.assignments = Schedule(self.now), ReplicaAssignments()
        for id, job in self.stored.items():
            self.assignments.publish(id, job.spec, 0, self.progress[id])
            self.schedule.admit(job, self.progress[id].model_copy(deep=True), self.now)

    def submit(self, cpu=1, workers=0, gpus=0, memory=None, **scheduling):
        pool = {"cpu": cpu, "gpus": gpus, "memory": memory}
        pools = {"primary": pool, **({"worker": {**pool, "replicas": workers}} if workers else {})}
        spec = {"kind": "custom", "program": {"type": "script", "code": "0" * 64, "entry": "a.py"}, "pools": pools}
        return self.admit(spec, scheduling)

    def launch(self, least, most, cpu=1, gpus=0, **scheduling):
        sizes = {"min_nodes": least, "max_nodes": most, "node": {"cpu": cpu, "gpus": gpus}}
        return self.admit({"kind": "elastic", "entry": "a", "options": {"run_as": "module"}, **sizes}, scheduling)

    def admit(self, spec, scheduling):
        id, unset = f"j{len(self.stored)}", dict.fromkeys(("reason", "started", "ended"))
        fixed = {"kind": spec["kind"], "state": "queued", "submitter": "", "submitted": 0, "attempts": 0, "nodes": []}
        self.stored[id], self.progress[id] = (
            JobInfo(id=id, name=id, spec=spec, scheduling=scheduling, **fixed, **unset),
            JobProgress(),
        )
        self.schedule.admit(self.stored[id], JobProgress(), self.now)
        return id

    def resume(self, id, most):
        job = self.stored.pop(id)  # it goes to the back
        spec = job.spec.model_copy(update={"min_nodes": 1, "max_nodes": most})
        reopening = Reopening(request="r", at=self.time, behind=0, attempts=job.attempts)
        self.progress[id] = reopened(self.progress[id], job.spec, spec, reopening, pause=0)
        self.stored[id] = job.model_copy(update={"state": JobState.QUEUED, "reason": None, "spec": spec})
        self.schedule.admit(self.stored[id], self.progress[id].model_copy(deep=True), self.now)

    def save(self):
        for change in self.schedule.take_changes():
            assert self.stored[change.job].state in UNFINISHED, "a job that has ended has changed"
            update = {"state": change.state, "reason": change.reason, "attempts": change.attempts}
            job = self.stored[change.job] = self.stored[change.job].model_copy(update=update)
            self.progress[job.id] = JobProgress.model_validate_json(change.progress.model_dump_json())
            self.assignments.publish(job.id, job.spec, 0, self.progress[job.id])
            self.events += [(job.id, *event) for event in change.events]

    def advance(self, seconds=0.0):
        self.time += seconds
        self.heard |= {name: self.time for name, node in self.nodes.items() if node.online}
        self.schedule.advance(self.now, list(self.nodes.values()), lambda name: self.time - self.heard[name])

    def poll(self, name):
        held = self.held[name]
        orders = self.assignments.differences(name, {id: id in self.halting for id in held})
        for assignment in orders.missing:
            self.schedule.missed(assignment, self.now)
        for id in orders.disown:
            del held[id]
        self.halting.update(orders.halt)
        self.halting.update(self.assignments.notices(name, {}).keys() & held.keys() - self.busy)  # they are idle
        held |= {assignment.id: assignment for assignment in orders.launch}
        for id in held.keys() - self.halting:
            self.schedule.ready(self.assignments.of_node(name)[id], ADDRESS, self.now)
            if self.assignments.of_node(name)[id].peers() and (name, id) not in self.running:
                self.running.add((name, id))
                self.starts[id] += 1
            if (name, id) in self.running:
                self.report(self.assignments.of_node(name)[id])

    def report(self, assignment):
        """A launcher is done with a generation that it is no member of, or that another member has left."""
        if assignment.progress.company:
            generation = assignment.progress.company.generation
            ids = {member.id for member in generation.members} if generation else set()
            if assignment.id not in ids or not ids <= {id for _, id in self.running} - self.halting:
                done_with = generation.number if generation else 0
                self.schedule.hear(assignment, LauncherReport(port=1, done_with=done_with, record={}), self.now)

    def nodes_of(self, job):
        return "".join(name for name, held in self.held.items() if any(one.job == job for one in held.values()))

    def exit(self, name, id, cause):
        assignment = self.assignments.of_node(name).get(id)
        if assignment:
            is_final = assignment.spec.kind == "elastic" and cause is not ExitCause.STOPPED
            self.schedule.ended(assignment, ReplicaExit(cause=cause, is_final=is_final), self.now)
            self.save()
        del self.held[name][id]
        self.running.discard((name, id))

    def settle(self):
        for _ in range(5):
            self.advance()
            for name in (name for name, node in self.nodes.items() if node.online):
                self.save()
                self.poll(name)
                for id in self.halting.intersection(self.held[name]):
                    self.exit(name, id, ExitCause.STOPPED)

    def finish(self, job, rank=0, cause=ExitCause.FINISHED):
        rank = f"{rank}-" if self.stored[job].kind == "custom" else ""  # any launcher may lead
        for name, id in sorted(self.running):
            if id in self.held[name] and id.startswith(f"{job}-{rank}") and self.nodes[name].online:
                self.exit(name, id, cause)
        self.settle()

    def states(self):
        self.settle()
        return [job.state for job in self.stored.values()]

    def why(self, job):
        return self.schedule.explain(self.schedule.gangs[job])


NAMES = st.sampled_from("abc")


class Machine(RuleBasedStateMachine):
    @initialize()
    def begin(self):
        self.world = World(a=(4, 2), b=(4, 0), c=(2, 1))

    @rule(
        cpu=st.sampled_from([0.5, 1, 2, 4]),
        workers=st.integers(0, 2),
        gpus=st.sampled_from([0, 0, 1, 2]),
        memory=st.sampled_from([None, "3G", "6G"]),
        priority=st.integers(0, 1),
        strategy=st.sampled_from(["standard", "spot"]),
        retries=st.integers(0, 2),
        restart_job_on_worker_restart=st.booleans(),
        disable_retries=st.sampled_from([False, False, True]),
        timeout=st.sampled_from([0, 0, 30]),
        max_wait_duration=st.sampled_from([0, 0, 30]),
        grouping=st.sampled_from([{}, {}, {"group": "g"}, {"group": "g", "cancel_in_progress": True}]),
    )
    def submit(self, grouping, **options):
        self.world.submit(**options, **grouping)

    @rule(
        least=st.integers(1, 2),
        more=st.integers(0, 2),
        cpu=st.sampled_from([1, 2, 4]),
        gpus=st.sampled_from([0, 0, 1]),
        priority=st.integers(0, 1),
        strategy=st.sampled_from(["standard", "spot"]),
    )
    def launch(self, least, more, **options):
        self.world.launch(least, least + more, **options)

    @rule(seconds=st.sampled_from([0, 1, 20]), saved=st.booleans())
    def advance(self, seconds, saved):
        self.world.advance(seconds)
        if saved:
            self.world.save()

    @rule(name=NAMES)
    def poll(self, name):
        if self.world.nodes[name].online:
            self.world.poll(name)

    @rule()
    def settle(self):
        self.world.settle()

    @precondition(lambda self: self.world.running)
    @rule(data=st.data(), cause=st.sampled_from([ExitCause.FINISHED, ExitCause.EXCEPTION, ExitCause.EXCEPTION]))
    def exit(self, data, cause):
        name, id = data.draw(st.sampled_from(sorted(self.world.running)))
        if id in self.world.held[name] and self.world.nodes[name].online:
            self.world.exit(name, id, cause)

    @precondition(lambda self: self.world.schedule.gangs)
    @rule(data=st.data())
    def cancel(self, data):
        self.world.schedule.gangs[data.draw(st.sampled_from(sorted(self.world.schedule.gangs)))].conclude(
            JobState.CANCELLED, ""
        )

    def ended_elastic_jobs(self):
        return [id for id, job in self.world.stored.items() if job.kind == "elastic" and job.state not in UNFINISHED]

    @precondition(ended_elastic_jobs)
    @rule(data=st.data(), most=st.integers(1, 3))
    def resume(self, data, most):
        self.world.resume(data.draw(st.sampled_from(self.ended_elastic_jobs())), most)

    @rule(name=NAMES, online=st.booleans())
    def cut_or_mend(self, name, online):
        self.world.nodes[name] = self.world.nodes[name].model_copy(update={"online": online})

    @rule(name=NAMES)
    def kill_node(self, name):
        self.world.held[name].clear()
        self.world.running = {(node, id) for node, id in self.world.running if node != name}

    @rule()
    def kill_coordinator(self):
        self.world.restart_coordinator()

    @invariant()
    def no_node_is_overcommitted(self):
        for name, node in self.world.nodes.items():
            for assignments in (self.world.assignments.of_node(name).values(), self.world.held[name].values()):
                pools = [assignment.spec.needs()[0] for assignment in assignments]
                gpus = [gpu for assignment in assignments for gpu in assignment.replica.gpus]
                assert sum(pool.cpu for pool in pools) <= node.capacity.cpu
                assert sum(pool.memory or 0 for pool in pools) <= node.capacity.memory
                assert len(gpus) == len(set(gpus) & set(node.capacity.gpus)) == sum(pool.gpus for pool in pools)

    @invariant()
    def nothing_starts_twice(self):
        assert max(self.world.starts.values(), default=1) == 1
        posted = [(one.job, one.rank) for name in "abc" for one in self.world.assignments.of_node(name).values()]
        assert len(posted) == len(set(posted))
        assert all(self.world.stored[job].state in (JobState.STARTING, JobState.RUNNING) for job, _ in posted)

    @invariant()
    def a_group_runs_one_job(self):
        grouped = [job.state for job in self.world.stored.values() if job.scheduling.group]
        assert grouped.count(JobState.STARTING) + grouped.count(JobState.RUNNING) <= 1

    def teardown(self):
        """Nothing starves: each standard job that fits gets to end, though small jobs never stop coming."""
        world = self.world
        for name in "abc":
            self.cut_or_mend(name, True)
        world.settle()
        gangs = world.schedule.gangs
        owed = {id for id in gangs if not gangs[id].position.spot and "could ever fit" not in (world.why(id) or "")}
        earlier = set(world.stored)
        for _ in range(15 * len(earlier)):
            world.advance(5)
            while owed & gangs.keys() and all(gangs[id].state is not JobState.QUEUED for id in gangs.keys() - earlier):
                world.submit(cpu=1)
                world.settle()
            if owed & gangs.keys():
                world.finish(min(world.schedule.started, key=lambda id: int(id[1:])))  # one, so that gaps stay small
        assert not owed & gangs.keys()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=40)


def test_a_spot_job_counts_as_standard_only_while_a_standard_one_waits_for_it_in_its_group():
    world = World(a=(1, 0))
    world.submit(strategy="spot", group="g")
    world.settle()
    other = world.submit()
    world.settle()
    waiting = world.submit(group="g")
    world.submit()
    world.restart_coordinator()
    world.finish(other)
    assert world.states() == ["running", "succeeded", "queued", "queued"]
    world.schedule.gangs[waiting].conclude(JobState.CANCELLED, "")
    world.settle()
    assert world.states() == ["queued", "succeeded", "cancelled", "running"]


def test_small_jobs_fill_gaps_until_only_they_are_in_a_large_ones_way():
    world = World(a=(4, 0))
    first, large, small = world.submit(cpu=2), world.submit(cpu=4), world.submit(cpu=1)
    assert world.states() == ["running", "queued", "running"]
    world.finish(first)
    late = world.submit(cpu=1)
    assert world.states() == ["succeeded", "queued", "running", "queued"]
    assert world.why(late) == f"waiting for 1 CPU; in use by job {small}; kept for job {large}"
    world.finish(small)
    assert world.states() == ["succeeded", "running", "succeeded", "queued"]


def test_priority_orders_the_queue_and_preempts_the_fewest_spot_jobs():
    world = World(a=(4, 0))
    for options in ({}, {"strategy": "spot"}, {"strategy": "spot"}, {"strategy": "spot", "priority": 5}):
        world.submit(**options)
        world.settle()
    world.submit(strategy="spot")
    world.submit(priority=1)
    assert world.states() == ["running", "running", "queued", "running", "queued", "running"]
    world.submit(cpu=3, priority=1)  # stopping all that it may would not be enough
    assert world.states()[1] == "running"


def test_time_in_the_queue_is_not_running_time_and_the_back_off_doubles():
    world = World(a=(1, 0))
    job, waits = world.submit(timeout=10, retries=3), []
    for _ in range(3):
        world.settle()
        world.advance(3)
        world.finish(job, cause=ExitCause.EXCEPTION)
        waits.append(world.why(job).rpartition(" ")[2])
        world.advance(100)
        world.save()
        world.restart_coordinator()
    assert (waits, world.states()) == (["1s", "2s", "4s"], ["running"])
    world.advance(1)
    assert world.states() == ["timed_out"]


def test_the_replica_that_failed_first_is_blamed_though_it_reports_last():
    world = World(a=(2, 0))
    job = world.submit(workers=1)
    world.settle()
    primary, worker = sorted(world.assignments.of_node("a").values())
    world.schedule.ended(worker, ReplicaExit(cause=ExitCause.EXCEPTION, detail="lost its peer"), world.now)
    world.advance(5)
    world.schedule.ended(primary, ReplicaExit(cause=ExitCause.MEMORY, detail="ran out of memory", age=6), world.now)
    world.save()
    assert world.stored[job].reason == "primary ran out of memory"


@pytest.mark.parametrize(("seconds", "cause"), [(599, ExitCause.FINISHED), (60, ExitCause.EXIT), (611, None)])
def test_a_busy_worker_that_outlasts_the_primary_gets_its_time_and_does_not_fail_the_job(seconds, cause):
    world = World(a=(4, 0))
    job = world.submit(workers=1)
    world.settle()
    world.busy.add(f"{job}-1-1")
    world.finish(job)
    assert world.states() == ["running"]
    world.advance(seconds)
    if cause:
        assert world.states() == ["running"]
        world.finish(job, 1, cause)
    assert world.states() == ["succeeded"]


def test_a_job_gives_up_its_places_if_a_lost_replica_finds_none():
    world = World(a=(1, 0), b=(1, 0))
    job = world.submit(workers=1)
    world.settle()
    world.nodes["b"] = world.nodes["b"].model_copy(update={"online": False})
    world.advance(20)
    assert (world.states(), world.why(job)) == (["running"], "waiting for 1 CPU; offline: b")
    world.advance(61)
    assert (world.states(), world.held["a"]) == (["queued"], {})


def test_a_job_starts_once_the_only_node_stops_requiring_a_runtime():
    world = World(a=(1, 0))
    free = world.nodes["a"]
    world.nodes["a"] = free.model_copy(update={"runtimes": PromotionStage.GAMMA})
    job = world.submit()
    assert world.states() == ["queued"]
    assert "a runs jobs only in runtimes that have reached gamma" in world.why(job)
    world.nodes["a"] = free
    assert world.states() == ["running"]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.lists(st.integers(1, 7), min_size=1, max_size=3))
def test_replicas_are_packed_whenever_they_can_be(needs, rooms):
    def fits(nodes):
        return all(
            sum(need for need, at in zip(needs, nodes, strict=True) if at == n) <= r for n, r in enumerate(rooms)
        )

    found = pack(
        [Resources(0, cpu, 0, None) for cpu in needs], {str(n): Resources(0, r, 0, None) for n, r in enumerate(rooms)}
    )
    assert bool(found) == any(map(fits, itertools.product(range(len(rooms)), repeat=len(needs))))
    assert not found or fits(list(map(int, found)))


def test_a_job_says_what_it_is_preparing_and_does_not_prepare_for_ever():
    world = World(a=(1, 0))
    job = world.submit()
    for seconds in (0, 0, 5):
        world.advance(seconds)
    assert world.why(job) == "preparing primary on a"
    world.advance(7200)
    assert (world.states(), world.stored[job].reason) == (["failed"], "preparing primary on a took more than 2h")


def test_a_launcher_that_reports_before_it_is_ready_is_in_no_generation():
    world = World(a=(1, 0))
    job = world.admit({"kind": "elastic", "entry": "a", "options": {"run_as": "module"}}, {})
    world.advance()
    world.save()
    (assignment,) = world.assignments.of_node("a").values()
    world.schedule.hear(assignment, LauncherReport(port=1, done_with=0, record=TrainingRecord()), world.now)
    world.advance(1)
    world.save()
    assert world.progress[job].company.generation is None


def test_a_resumed_job_has_its_timeout_anew_and_waits_in_its_group_as_a_new_one_does():
    world = World(a=(1, 0), b=(1, 0))
    job = world.launch(2, 2, timeout=10, group="g")
    world.settle()
    world.advance(10)
    assert world.states() == ["timed_out"]
    world.resume(job, most=1)
    world.settle()
    world.advance(9)
    assert (world.states(), world.progress[job].nodes(), world.progress[job].company.generation.number) == (
        ["running"],
        ["a"],
        2,
    )
    world.advance(1)
    world.settle()
    world.submit(group="g")
    world.settle()
    world.resume(job, most=1)
    world.submit(group="g")
    assert world.states() == ["running", "cancelled", "queued"]


def test_an_elastic_job_grows_only_while_that_pays():
    def nodes_after(rate_with_two):
        world = World(a=(1, 0), b=(1, 0), c=(1, 0))
        world.nodes["c"].online = False
        world.admit({"kind": "elastic", "entry": "a", "options": {"run_as": "module"}, "max_nodes": 3}, {})
        world.settle()
        record = TrainingRecord(
            revision=1, throughput=[Throughput(1, 1, 100, 100), Throughput(2, 2, 100 * rate_with_two, 100)]
        )
        (assignment,) = world.held["a"].values()
        world.schedule.hear(assignment, LauncherReport(port=1, done_with=0, record=record), world.now)
        world.nodes["c"] = world.nodes["c"].model_copy(update={"online": True})
        world.settle()
        return [name for name, held in world.held.items() if held]

    assert (nodes_after(1.8), nodes_after(1.05)) == (["a", "b", "c"], ["a", "b"])
