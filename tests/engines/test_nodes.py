"""The suite on enrolled nodes, and what needs no cluster."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.coordinator.provisioning.reconcile import Pilot, PilotDemand, reconcile
from covey.engines.engine import ClaimState, ClaimStatus
from covey.protocol.pilots import PilotBinding, ReplicaResources
from tests.engines.island import eventually
from tests.engines.suite import Site, Suite, in_use
from tests.runtimes import services


class Nodes(Site):
    def start_node(self, name):
        self.cluster.start_node(name, "--accept=custom", "--accept=elastic", env=self.env)

    def lose_one(self, job):
        lost = job["nodes"][1]
        self.cluster.kill(self.cluster.nodes[lost])
        eventually(lambda: "2, 1]" in self.cluster.job_log(job["id"]))
        self.start_node(lost)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, podman):
    with services.registry(tmp_path_factory.mktemp("registry")) as registry:
        site = Nodes(tmp_path_factory.mktemp("nodes"), registry, podman.env)
        for name in ("n0", "n1"):
            site.start_node(name)
        site.cluster.await_nodes()
        yield site
        site.covey.close()


@pytest.fixture
def site(nodes, monkeypatch):
    with in_use(nodes, monkeypatch):
        yield nodes


@pytest.mark.services
@pytest.mark.xdist_group("nodes")
class TestNodes(Suite):
    pass


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("submit job.py --engine Slurm --priority 1", "the engine slurm cannot honour priority"),
        ("launch --engine k8s --strategy spot job.py", "the engine kubernetes cannot honour strategy"),
        ("submit job.py --engine slurm --gpus 1 --accelerator amd", "the engine slurm cannot honour accelerator"),
        ("submit job.py --partition gpu", "partition goes with the engine slurm"),
        ("submit job.py --engine ray", "the engine ray is for `covey run`"),
        ("submit job.py --engine pbs", "it should be 'slurm' or 'kubernetes'"),
        ("run job.py --clients 1 --engine slurm", "the others go with submit and launch"),
        ("run job.py --clients 1 --engine ray --workers 0", "the engine ray cannot honour --workers 0"),
        ("submit job.py --engine slurm", "needs sbatch, which is not on PATH"),
        ("launch --engine kubernetes job.py", "the engine kubernetes needs"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_by_name(covey, command, expected):
    covey.write("job.py", "")
    assert expected in covey(*command.split(), env={"PATH": "/nowhere", "KUBECONFIG": "/nowhere"}, status=2).stderr
    assert not (covey.folder / "runs").exists()


def test_a_missing_slurm_conf_is_named(covey):
    for name in ("job.py", "sbatch", "squeue", "scancel"):
        covey.write(name, "").chmod(0o755)
    env = {"PATH": str(covey.folder), "SLURM_CONF": "/nowhere"}
    assert "SLURM_CONF names /nowhere" in covey("submit", "job.py", "--engine=slurm", env=env, status=2).stderr


SIZES = [ReplicaResources(cpu=cpu, memory=0, gpus=0, accelerator=None) for cpu in (1, 2)]
sizes, jobs, claims = st.sampled_from(SIZES), st.sampled_from("ab"), st.sampled_from("uvwxyz")


@given(
    st.dictionaries(jobs, st.builds(PilotDemand, st.lists(sizes, max_size=4), st.just(()), st.just(False))),
    st.lists(st.tuples(jobs, claims, sizes, st.booleans(), st.sampled_from([None, 1, 20])), max_size=8),
    st.lists(
        st.sampled_from([ClaimState.WAITING, ClaimState.RUNNING, ClaimState.RUNNING, ClaimState.LOST]),
        min_size=6,
        max_size=6,
    ),
)
def test_after_reconciling_each_job_has_just_what_it_wants_and_no_claim_is_left_over(wants, rows, states):
    pilots = [
        Pilot(f"p{number}", PilotBinding(job=job, engine="slurm", claim=claim, berth=size), is_busy, silence)
        for number, (job, claim, size, is_busy, silence) in enumerate(rows)
    ]
    statuses = {claim: ClaimStatus(state, "") for claim, state in zip("uvwxyz", states, strict=True)}
    running = {claim: 60 for claim in statuses if statuses[claim].state is ClaimState.RUNNING}
    steps = reconcile(wants, pilots, statuses, running)
    kept = [pilot for pilot in pilots if pilot.name not in (*steps.lost, *steps.dismissed)]
    assert set(steps.cancelled) == statuses.keys() - {pilot.pledge.claim for pilot in kept}
    assert all(pilot.pledge.job in wants and statuses[pilot.pledge.claim].is_alive for pilot in kept)
    assert not any(pilot.is_busy and pilot.pledge.job in wants for pilot in pilots if pilot.name in steps.dismissed)
    for job, want in wants.items():
        has, busy = (Counter(p.pledge.berth for p in kept if p.pledge.job == job and p.is_busy >= n) for n in (0, 1))
        assert has + steps.lacking.get(job, Counter()) == Counter(want.resources) | busy
