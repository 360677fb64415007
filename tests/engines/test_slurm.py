"""The suite on a real Slurm, and what is Slurm's own."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

from covey.jobs import JobFailed
from tests.engines import slurm_cluster
from tests.engines.island import eventually, island, needs
from tests.engines.suite import DESCENT, SLEEPER, Site, Suite, in_use
from tests.runtimes import services

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("slurm")]


class OnSlurm(Site):
    engine, server_flags = "slurm", ("--engine=slurm",)

    def held(self):
        return self.slurm.jobs()

    def id_of(self, name):
        """By the id of our job, or the name of a pilot."""
        lines = self.slurm("squeue", "--noheader", "--format=%i %j").splitlines()
        return next(line.split()[0] for line in lines if name in line)

    def latest(self):
        """Its state, and how many CPUs it had."""
        return self.slurm("squeue", "--noheader", "--states=all", "--sort=-i", "--format=%T %C").split()[:2]

    def lose_one(self, job):
        """Its successor has to wait, so that the job is seen to shrink and to grow."""
        self.slurm("scontrol", "update", "PartitionName=main", "State=DOWN")
        self.slurm("scancel", "--signal=KILL", f"{self.id_of(job['nodes'][1])}.0")
        eventually(lambda: "2, 1]" in self.cluster.job_log(job["id"]))
        self.slurm("scontrol", "update", "PartitionName=main", "State=UP")


@pytest.fixture(scope="module")
def on_slurm(tmp_path_factory):
    needs("apptainer")
    folder = tmp_path_factory.mktemp("slurm")
    caches = {"APPTAINER_CACHEDIR": str(folder / "apptainer"), "XDG_CACHE_HOME": str(folder / "cache")}
    with island(), slurm_cluster.started() as slurm, services.registry(folder / "registry") as registry:
        site = OnSlurm(folder, registry, slurm.env | caches)
        site.slurm = slurm
        yield site
        site.covey.close()


@pytest.fixture
def site(on_slurm, monkeypatch):
    with in_use(on_slurm, monkeypatch):
        yield on_slurm


class TestSlurm(Suite):
    def test_options_map_to_sbatch_and_its_time_limit_requeue_and_scancel_to_states(self, site, tmp_path):
        """In one test, since Slurm looks at time limits only twice a minute."""
        job = site.sleeper(partition="urgent", account="lab", gpus=1, cpu=1.5, memory="1G", timeout="2h", grace=20)
        id = site.id_of(job.id)
        said = site.slurm("scontrol", "show", "job", id)
        for field in ("Partition=urgent", "Account=lab", "TimeLimit=02:00:00", "CPUs/Task=2", "mem=1224M", "gpu:1"):
            assert field in said
        site.slurm("scontrol", "update", f"JobId={id}", "TimeLimit=1")
        refused = site.submit("", partition="nowhere")
        with pytest.raises(JobFailed, match=r"Slurm has refused it: .*nvalid partition"):
            refused.wait(30)

        requeued, cancelled = site.sleepers_with({}, {})
        first = site.id_of(requeued.id)
        site.slurm("scontrol", "requeue", first)
        second = site.id_of(cancelled.id)
        site.slurm("scancel", second)
        eventually(lambda: f"Slurm job {first} is pending" in (requeued.reason or ""))
        site.slurm("scontrol", "update", f"JobId={first}", "StartTime=now")
        requeued.wait(60)
        assert "went on from SIGTERM" in requeued.logs()
        with pytest.raises(JobFailed, match=f"cancelled: Slurm job {second} was cancelled"):
            cancelled.wait(30)

        with pytest.raises(JobFailed, match=f"timed_out: Slurm job {id} has reached its time limit"):
            job.wait(90)
        assert [path.read_text() for path in job.pull(tmp_path)] == ["SIGTERM"]

    def test_an_outage_neither_fails_nor_doubles_a_job_and_one_goes_on_after_pre_emption(self, site):
        job, (controller, *_) = site.sleeper(), site.slurm.daemons.named("slurmctld")
        controller.suspend()
        try:
            waiting = site.submit("print('ran')")
            eventually(lambda: "Slurm is not" in (waiting.reason or ""))
        finally:
            controller.resume()
        waiting.wait(60)
        assert (waiting.logs().count("ran"), job.logs().count("began"), job.state) == (1, 1, "running")

        urgent = site.slurm("sbatch", "--parsable", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 600")
        eventually(lambda: "is pending" in (job.reason or ""))
        site.slurm("scancel", urgent)
        job.wait(60)
        assert "went on from SIGTERM" in job.logs()
        assert "was pre-empted" in site.events(job.id)
        site.check_clear()
        assert site.latest() == ["COMPLETED", "1"]

    def test_with_no_coordinator_a_killed_command_leaves_nothing_and_resumes(self, site, covey):
        env = site.env | {"COVEY_ADVERTISE": "127.0.0.2"}
        command = ("submit", covey.write("job.py", SLEEPER), "--engine=slurm", "--out=out")
        process = covey.start(*command, "--", site.mark, env=env)
        eventually(lambda: len(site.sleepers()) > 2)
        os.kill(process.pid, signal.SIGKILL)
        site.check_clear()

        # This time one of Slurm's commands vanishes, so that it cannot tell whether it has left anything.
        (covey.folder / "bin").mkdir()
        for name in ("sbatch", "scancel", "squeue", "srun"):
            (covey.folder / "bin" / name).symlink_to(shutil.which(name))
        covey.write("job.py", f"\n    import os; os.unlink('bin/sbatch'){SLEEPER}")
        said = covey(*command, "--resume", "--force", env=env | {"PATH": str(covey.folder / "bin")}).stderr
        assert "went on from SIGTERM" in said
        prefix = re.search(r"could not clear up on slurm; .* start with (\S+)", said)[1]
        assert prefix in site.slurm("squeue", "--states=all", "--format=%j")

    def test_with_no_coordinator_an_elastic_job_learns_in_one_batch_job_that_completes(self, site, covey):
        said = covey("launch", "--engine=slurm", "--nnodes=2", "--out=elastic", DESCENT, "2", env=site.env).stderr
        learned = json.loads((covey.folder / "elastic/model/model.json").read_text())["w"]
        np.testing.assert_allclose(learned, [1, -2, 3], atol=0.05)
        assert (site.held(), site.latest(), "could not" in said) == ([], ["COMPLETED", "2"], False)
