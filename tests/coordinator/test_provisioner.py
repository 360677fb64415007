"""A real coordinator's dealings with an engine whose every answer the test decides, and with nodes that obey."""

import asyncio

import pytest

from covey.coordinator.coordinator import Coordinator
from covey.coordinator.devices.attestation import DeviceRules
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.provisioning.provisioner import MAX_CRASHES, CoordinatorAddress
from covey.coordinator.scheduling.schedule import Now
from covey.coordinator.store import jobs
from covey.coordinator.store.database import Database
from covey.coordinator.tls import CertificateAuthority
from covey.engines.engine import ClaimState, ClaimStatus, Engine, EngineRefusal
from covey.protocol.messages import NodeTerms
from covey.protocol.replicas import Address, Capacity, LauncherReport, ReplicaExit
from covey.protocol.states import EngineName, ExitCause
from covey.protocol.submission import Submission
from covey.protocol.training import TrainingRecord


class FakeEngine(Engine):
    shares_claims = True

    def __init__(self):
        self.claims, self.claim_statuses, self.refusal, self.asked = {}, {}, None, 0

    def own_host(self):
        return "here"

    def start(self, claim):
        self.asked += 1
        if self.refusal:
            raise EngineRefusal(self.refusal)
        self.claims[claim.name], self.claim_statuses[claim.name] = (
            claim,
            ClaimStatus(ClaimState.WAITING, "it is pending"),
        )

    def look(self):
        return dict(self.claim_statuses)

    def cancel(self, claim):
        self.claim_statuses.pop(claim, None)


class World:
    def __init__(self, folder, run, nodes):
        home, self.run, self.engine, self.running, self.time = CoordinatorFolder(folder), run, FakeEngine(), set(), 1.0
        self.coordinator = it = Coordinator(
            home, Database(home.sqlite_url), CertificateAuthority(folder / "tls"), "", 1, DeviceRules(1, 1, None)
        )
        it.clock.now, it.scheduler.now = lambda: self.time, lambda: Now(self.time, self.time)
        it.use(EngineName.SLURM, self.engine, CoordinatorAddress("https://here:1", it.authority.fingerprint, None))
        spec = {"kind": "elastic", "entry": "a", "options": {"run_as": "module"}}
        spec |= {"min_nodes": nodes[0], "max_nodes": nodes[1]}
        job = it.db.run_now(jobs.add, "job", Submission(name="a", spec=spec, scheduling={"engine": "slurm"}), "me")
        run(it.scheduler.admit(job))
        self.gang = it.scheduler.schedule.gangs["job"]
        self.settle()

    def settle(self, seconds=0):
        it, self.time = self.coordinator, self.time + seconds
        scheduler, schedule = it.scheduler, it.scheduler.schedule
        for _ in range(4):
            nodes = it.presence.nodes()
            self.running &= {node.name for node in nodes}
            terms = NodeTerms(accept=["elastic"], capacity=Capacity(cpu=1, memory=1 << 30))
            it.presence.know([node.model_copy(update=dict(terms)) for node in nodes if node.name in self.running])
            for name in self.running:
                it.presence.hear(name, None)
                for assignment in list(scheduler.assignments.of_node(name).values()):
                    if assignment.progress.verdict:
                        schedule.ended(assignment, ReplicaExit(cause=ExitCause.STOPPED), scheduler.now())
                    schedule.ready(assignment, Address(host="here", port=1), scheduler.now())
                    if assignment.replica.done_with is None:
                        self.report(name, done_with=self.generation())
            schedule.advance(scheduler.now(), it.presence.nodes(), it.presence.silence)
            self.run(scheduler.save())
            self.run(it.provisioners[EngineName.SLURM]._step())

    def generation(self):
        generation = self.gang.progress.company.generation
        return generation.number if generation else 0

    def assignment(self, name):
        (assignment,) = self.coordinator.scheduler.assignments.of_node(name).values()
        return assignment

    def report(self, name, **fields):
        scheduler = self.coordinator.scheduler
        scheduler.schedule.hear(
            self.assignment(name), LauncherReport(port=1, record=TrainingRecord(), **fields), scheduler.now()
        )

    def waiting(self):
        return [
            claim
            for claim, claim_status in self.engine.claim_statuses.items()
            if claim_status.state is ClaimState.WAITING
        ]

    def set_state(self, claim, fate):
        self.engine.claim_statuses[claim] = ClaimStatus(fate, f"{claim} is {fate.name}")
        self.settle()

    def start_pilots(self, claim):
        self.running |= self.engine.claims[claim].ticket.credentials.keys()
        self.set_state(claim, ClaimState.RUNNING)
        return claim

    def why(self):
        return self.coordinator.scheduler.schedule.explain(self.gang)


@pytest.fixture
def world(tmp_path):
    made = []
    with asyncio.Runner() as runner:
        yield lambda *nodes: made.append(World(tmp_path, runner.run, nodes)) or made[-1]
    made[0].coordinator.db.close()


@pytest.mark.parametrize("fate", [ClaimState.CRASHED, ClaimState.IMPOSSIBLE])
def test_a_job_that_trains_outlasts_pilots_that_cannot_start_and_asks_less_and_less_often(world, fate):
    world = world(1, 2)
    world.start_pilots(world.waiting()[0])
    for miss in range(MAX_CRASHES + 1):
        world.set_state(*world.waiting(), fate)
        world.settle(5 * 2**miss - 1)
        assert (world.gang.state, world.why(), world.waiting()) == ("running", None, [])
        world.settle(2)
    world.start_pilots(*world.waiting())
    assert len(world.gang.progress.company.generation.members) == 2


def test_a_job_that_has_not_begun_fails_with_its_pilots(world):
    world = world(1, 1)
    for _ in range(MAX_CRASHES):
        world.set_state(*world.waiting(), ClaimState.CRASHED)
    assert (world.gang.state, world.gang.reason.endswith("is CRASHED")) == ("failed", True)


def test_a_refusal_ends_a_job_only_once_it_cannot_train(world):
    world = world(1, 2)
    first, second = map(world.start_pilots, world.waiting())
    world.engine.refusal = "the account is closed"
    world.set_state(second, ClaimState.LOST)
    assert (world.gang.state, world.why(), world.engine.asked) == ("running", None, 3)
    world.set_state(first, ClaimState.LOST)
    assert (world.gang.state, world.gang.reason) == ("failed", "the account is closed")


def test_an_unfit_pilot_is_not_replaced_at_once(world):
    world = world(1, 2)
    first, second = map(world.start_pilots, world.waiting())
    world.report(first, done_with=world.generation(), unfit={world.assignment(second).id: "is slow"})
    world.settle()
    assert (world.gang.state, world.waiting()) == ("running", [])
    world.settle(6)
    assert len(world.waiting()) == 1


def test_the_minimum_is_asked_for_in_one_piece_and_time_spent_waiting_for_it_is_no_timeout(world):
    world = world(3, 5)
    assert [len(claim.ticket.credentials) for claim in world.engine.claims.values()] == [3, 1, 1]
    world.set_state(world.start_pilots(world.waiting()[1]), ClaimState.TIMED_OUT)
    assert (world.gang.state, len(world.waiting())) == ("queued", 3)
    world.set_state(world.start_pilots(world.waiting()[0]), ClaimState.TIMED_OUT)
    assert world.gang.state == "timed_out"


def test_a_job_that_is_back_in_the_queue_gives_up_a_claim_that_has_lost_a_pilot(world):
    world = world(2, 2)
    claim = world.start_pilots(*world.waiting())
    world.settle(1)
    world.running.remove(f"{claim}-1")
    world.settle(20)
    assert (world.gang.state, claim in world.engine.claim_statuses, len(world.waiting())) == ("running", True, 1)
    world.settle(61)
    world.settle(5)
    assert (world.gang.state, claim in world.engine.claim_statuses) == ("queued", False)
    assert world.gang.reason == "it had fewer than its 2 nodes, and found no more"
    for one in world.waiting():
        world.start_pilots(one)
    assert world.gang.state == "running"


def test_a_job_says_which_address_is_not_being_called_and_misses_no_nodes_as_it_finishes(world):
    world = world(2, 2)
    claim = world.waiting()[0]
    world.set_state(claim, ClaimState.RUNNING)
    assert world.why() == "slurm has found room; waiting for it to call https://here:1"
    world.start_pilots(claim)
    scheduler = world.coordinator.scheduler
    scheduler.schedule.ended(world.assignment(f"{claim}-1"), ReplicaExit(cause=ExitCause.FINISHED), scheduler.now())
    assert (world.gang.state, world.why()) == ("running", None)


def test_a_pilot_that_is_dismissed_is_not_reported_as_a_lost_node(world, caplog):
    world = world(1, 1)
    name, scheduler = world.start_pilots(*world.waiting()), world.coordinator.scheduler
    world.run(scheduler._record_absences())
    scheduler.schedule.ended(
        world.assignment(name), ReplicaExit(cause=ExitCause.FINISHED, is_final=True), scheduler.now()
    )
    world.run(scheduler.save())
    world.coordinator.presence.mark_as_gone([name])  # which comes some time before it is struck off
    world.run(scheduler._record_absences())
    assert (world.gang.state, "offline" in caplog.text) == ("succeeded", False)


def test_a_job_whose_pilots_are_refused_fails_with_the_reason(world):
    world = world(1, 1)
    for _ in range(MAX_CRASHES):
        (claim,) = world.waiting()
        world.coordinator.presence.refuse(claim, "upgrade Covey on the node")
        world.set_state(claim, ClaimState.RUNNING)
    assert (world.gang.state, world.gang.reason) == ("failed", f"{claim} is refused; upgrade Covey on the node")
