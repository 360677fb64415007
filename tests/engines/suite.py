"""What holds on every engine. Each engine's tests subclass `Suite`, and give it a `site`."""

import json
import secrets
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from covey.jobs import ContainerJob, Job, JobFailed, ScriptJob
from covey.protocol.runtimes import Build, Runtime
from tests import containers
from tests.cluster import Cluster
from tests.conftest import Command
from tests.engines.island import eventually, push

DESCENT = Path(__file__).with_name("descent.py")
HOSTILE = ["$(touch /tmp/pwned)", "`id`; echo $HOME", 'it\'s "so"\n', "$(PATH) $$", ""]
PAIR = """
    import json, os, pathlib, socket, sys, time

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        heard = socket.create_server(("", address[1])).accept()[0].recv(100).decode()
        given = pathlib.Path(os.environ["SM_CHANNEL_DATA"], "word").read_text()
        the_pilots = sorted(os.environ.keys() & {"COVEY_TICKET", "SLURM_NTASKS", "SLURM_PROCID", "OPERATORS_KEY"})
        told = [heard, given, sys.argv[1:], os.environ["KEY"], the_pilots]
        pathlib.Path(os.environ["AIP_MODEL_DIR"], "told").write_text(json.dumps(told))
        print("the key is", os.environ["KEY"])
    elif os.environ["COVEY_ATTEMPT"] == "1":
        sys.exit(3)
    else:
        socket.create_connection(address).sendall(b"attempt 2")
        time.sleep(600)
"""
SLEEPER = """
    import os, pathlib, signal, subprocess, sys, time

    saved = pathlib.Path(os.environ["AIP_CHECKPOINT_DIR"], "saved")
    if saved.exists():
        print("went on from", saved.read_text())
        sys.exit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(not saved.write_text("SIGTERM")))
    subprocess.Popen(["sh", "-c", "sleep 600; :", sys.argv[1]], start_new_session=True)
    print("began")
    time.sleep(600)
"""
# For an image that holds busybox alone. Its first attempt fails, and its second finds the checkpoint.
ENTRY = """
    /busybox mkdir -p ../save && echo $COVEY_ATTEMPT | /busybox tee -a 'a log' >>../save/model
    cd /opt/ml
    test -e checkpoints/saved || { echo once >checkpoints/saved; echo why >output/failure; exit 4; }
    /busybox cat /opt/ml/input/data/data/word /opt/ml/checkpoints/saved >/opt/ml/model/told
    printf '%s|' "$@" "$KEY" >>/opt/ml/model/told
"""
LENT = """
    import os, subprocess, sys

    source = "/opt/covey-runtime/source/covey"
    print("compiled:", os.path.isdir(f"{source}/core/__pycache__"), "writable:", os.access(source, os.W_OK))
    subprocess.run([sys.executable, "-I", "-c", "import covey.core.errors; print('from', covey.__file__)"], check=True)
"""


class Site:
    """A coordinator, and whatever places its jobs."""

    engine = "nodes"
    server_flags = ()

    def __init__(self, folder, registry, env=None):
        self.covey, self.registry, self.env = Command(folder, forks=False), registry, env or {}
        self.cluster, self.mark = Cluster(self.covey), secrets.token_hex(8)
        self.covey.write("data/word", "given\n")
        self.start_server()

    def start_server(self):
        self.cluster.start_server(*self.server_flags, env=self.env | {"OPERATORS_KEY": "not for jobs"})
        self.cluster.url = self.cluster.url.replace("0.0.0.0", "127.0.0.1")

    def submit(self, job, **options):
        job = ScriptJob(self.covey.write("job.py", job)) if isinstance(job, str) else job
        return job.submit(**{"engine": self.engine, "cpu": 0.1, **options})

    def sleepers_with(self, *options):
        jobs = [self.submit(SLEEPER, args=[self.mark], **each) for each in options]
        for job in jobs:
            eventually(lambda: "began" in job.logs(), 90)  # noqa: B023
        return jobs

    def sleeper(self, **options):
        return self.sleepers_with(options)[0]

    def events(self, id):
        return "\n".join(event["message"] for event in self.cluster.api("GET", f"/v1/jobs/{id}/events"))

    def sleepers(self):
        return [one for one in psutil.process_iter(["cmdline"]) if self.mark in (one.info["cmdline"] or ())]

    def held(self):
        """What the engine holds for us."""
        return []

    def lose_one(self, job):
        raise NotImplementedError

    def check_clear(self):
        eventually(lambda: not (self.held() or self.sleepers()))
        eventually(lambda: not any(node["pledge"] for node in self.cluster.api("GET", "/v1/nodes")))


def busybox(folder, image, *entrypoint, **config):
    with tarfile.open(folder / "busybox.tar", "w") as tar:
        tar.add("/bin/busybox", "busybox")
    return push(folder, image, [folder / "busybox.tar"], Entrypoint=["/busybox", *entrypoint], **config)


def outdated_runtime(folder, image):
    """The build of a runtime with no packages, in whose image Covey cannot be imported."""
    root, base, layer = folder / "root", folder / "base.tar", folder / "runtime.tar"
    packages = root / "venv/lib" / Path("/usr/bin/python3").resolve().name / "site-packages"
    for path, text in {
        packages / "covey.pth": "/opt/covey-runtime/source",
        root / "source/covey/__init__.py": "raise SystemExit('the Covey of the image has run')",
        root / "venv/pyvenv.cfg": "home = /usr/bin",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (root / "venv/bin").mkdir()
    (root / "venv/bin/python").symlink_to("/usr/bin/python3")
    containers.pack(base)
    with tarfile.open(layer, "w") as tar:
        tar.add(root, "opt/covey-runtime")
    push(folder, image, [base, layer], Env=["PATH=/usr/bin:/bin"], User="10001:10001")
    runtime = Runtime(name="outdated", digest=f"sha256:{'0' * 64}", image=image, python="3.11", lock=[])
    return Build(runtime=runtime, recipe="0" * 64, labels={}, checks=[], tags=[])


@contextmanager
def in_use(site, monkeypatch):
    for name, value in site.cluster.env.items():
        monkeypatch.setenv(name, value)
    try:
        yield site
    finally:
        for job in site.cluster.api("GET", "/v1/jobs"):
            site.cluster.api("POST", f"/v1/jobs/{job['id']}/cancel")
        log = site.cluster.log("server")
        print(log)
    site.check_clear()
    assert "Traceback" not in log


class Suite:
    def test_replicas_find_each_other_and_one_is_retried(self, site, tmp_path):
        inputs, secret = {"data": site.covey.folder / "data"}, {"KEY": "hunter2-hunter2"}
        job = site.submit(
            PAIR, replicas=2, retries=1, grace=1, args=HOSTILE, inputs=inputs, secrets=secret, out=tmp_path / "out"
        )
        job.wait(120)
        told = json.loads((tmp_path / "out/model/told").read_text())
        assert told == ["attempt 2", "given\n", HOSTILE, secret["KEY"], []]
        assert "the key is" in job.logs()
        assert secret["KEY"] not in job.logs()

    def test_an_image_runs_with_its_own_entrypoint_and_is_retried_with_its_checkpoint(self, site, tmp_path):
        image = busybox(tmp_path, f"{site.registry.host}/entry:1", "sh", "-c", ENTRY, "entry", WorkingDir="/app")
        options = {
            "inputs": {"data": site.covey.folder / "data"},
            "secrets": {"KEY": "a 'key'"},
            "out": tmp_path / "out",
        }
        job = site.submit(ContainerJob(image), args=HOSTILE, retries=1, **options)
        job.wait(120)
        assert (tmp_path / "out/model/told").read_text() == "given\nonce\n" + "|".join([*HOSTILE, "a 'key'", ""])
        work = tmp_path / "out/work"
        kept = {str(path.relative_to(work)): path.read_text() for path in work.rglob("*") if path.is_file()}
        assert kept == {"a log": "1\n2\n", "_up/save/model": "1\n2\n"}
        assert "exited with status 4:\nwhy" in site.events(job.id)

    def test_a_runtime_imports_the_covey_of_its_machine_and_not_its_own(self, site, tmp_path):
        build = outdated_runtime(tmp_path, f"{site.registry.host}/outdated:1")
        site.cluster.api("POST", "/v1/runtimes/outdated", build.model_dump(mode="json"))
        job = site.submit(LENT, runtime="outdated")
        job.wait(120)
        assert "from /opt/covey-runtime/source/covey/__init__.py" in job.logs()
        if site.engine != "kubernetes":  # where the copy goes with the job's pod
            assert "compiled: True writable: False" in job.logs()

    def test_a_timeout_a_group_and_a_cancel_each_end_a_job_and_leave_nothing(self, site, tmp_path):
        late, older = site.sleepers_with({"timeout": 4}, {"group": "g"})
        newer = site.sleeper(group="g", cancel_in_progress=True)
        assert (older.state, older.reason) == ("cancelled", f"replaced by job {newer.id} in the group g")
        assert site.sleepers()
        newer.cancel()
        with pytest.raises(JobFailed, match="timed_out"):
            late.wait(30)
        for job in (late, newer):
            assert [path.read_text() for path in job.pull(tmp_path / job.id)] == ["SIGTERM"]
        assert not site.sleepers()

    def test_an_elastic_job_outlasts_its_coordinator_and_a_lost_node_and_learns(self, site, tmp_path):
        flags = ("--nnodes=1:2", "--cpu=0.1", f"--engine={site.engine}", "--detach")
        id = site.cluster("launch", *flags, DESCENT, "212").stdout.strip()
        eventually(lambda: "2]" in site.cluster.job_log(id), 120)
        before = site.held()
        site.cluster.kill(site.cluster.server)
        site.start_server()
        eventually(lambda: len(site.cluster.online()) >= 2)
        assert (site.held(), site.cluster.job(id)["attempts"]) == (before, 1)
        site.lose_one(site.cluster.job(id))
        Job(id).wait(120)
        Job(id).pull(tmp_path)
        np.testing.assert_allclose(json.loads((tmp_path / "model/model.json").read_text())["w"], [1, -2, 3], atol=0.01)
