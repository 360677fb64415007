"""The suite on a real Kubernetes, with no more rights than our manifests grant, and what is Kubernetes' own."""

import json
import shutil

import pytest

from covey.engines.engine import Claim
from covey.engines.settings import EngineSettings
from covey.jobs import ContainerJob, JobFailed
from covey.protocol.client.link import Link, Unavailable
from covey.protocol.pilots import PilotBinding, ReplicaResources, Ticket
from covey.protocol.states import EngineName
from covey.protocol.submission import Scheduling
from tests import containers
from tests.engines import kubernetes_cluster
from tests.engines.island import eventually, island, push
from tests.engines.kubernetes_cluster import HOST, REPOSITORY
from tests.engines.suite import Site, Suite, busybox, in_use
from tests.runtimes import services

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(400)]


class OnKubernetes(Site):
    engine, server_flags = "kubernetes", ("--engine=kubernetes", "--host=0.0.0.0")

    def held(self):
        return self.kubectl.ours("pods") + self.kubectl.ours("secrets")

    def evict(self, node):
        (pod,) = (name for name in self.kubectl.ours() if name.endswith(node))
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        self.kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{pod}/eviction", "-f", "-", input=eviction)

    def lose_one(self, job):
        """As when a node is drained. Its successor has to wait, so that the job is seen to shrink and to grow."""
        self.kubectl("cordon", "localhost")
        self.evict(job["nodes"][1])
        eventually(lambda: "2, 1]" in self.cluster.job_log(job["id"]))
        eventually(lambda: "evicted" in self.events(job["id"]))
        self.kubectl("uncordon", "localhost")


@pytest.fixture(scope="module")
def on_kubernetes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    containers.pack(folder / "base.tar")
    layers = [folder / "base.tar", kubernetes_cluster.covey_layer(folder)]
    with island(), services.registry(folder / "registry") as registry:
        pause = busybox(folder, f"{registry.host}/pause:1", "sleep", "100000")
        image = push(folder, f"{registry.host}/covey:1", layers, Env=["PATH=/usr/bin:/bin", "HOME=/tmp"])
        with kubernetes_cluster.started(pause) as kubectl:
            kubectl("apply", "-f", REPOSITORY / "deploy/coordinator/access.yaml")
            config = kubectl.write_config("covey", kubectl("create", "token", "covey").strip())
            site = OnKubernetes(folder, registry, {"KUBECONFIG": str(config), "COVEY_KUBERNETES_IMAGE": image})
            site.kubectl, site.image, site.pause = kubectl, image, pause
            yield site
            site.covey.close()


@pytest.fixture
def site(on_kubernetes, monkeypatch):
    with in_use(on_kubernetes, monkeypatch):
        yield on_kubernetes


class TestKubernetes(Suite):
    def test_memory_a_missing_image_and_a_pod_that_does_not_fit_are_reported(self, site):
        hog = ContainerJob(site.pause, command=["/busybox", "sh", "-c", "x=x; while :; do x=$x$x; done"])
        jobs = {
            "failed: primary ran out of memory": site.submit(hog, memory="32M"),
            "failed: pod .* cannot pull its image": site.submit(ContainerJob(f"{site.pause}0", command=["true"])),
            "expired: .* cannot be scheduled: .*Insufficient nvidia.com/gpu": site.submit(
                "", gpus=1, max_wait_duration=6
            ),
        }
        for expected, job in jobs.items():
            with pytest.raises(JobFailed, match=expected):
                job.wait(60)

    def test_an_evicted_image_saves_and_goes_on_and_an_outage_neither_fails_nor_doubles_a_job(self, site):
        script = "cat /opt/ml/checkpoints/* && exit; trap 'echo saved >/opt/ml/checkpoints/x; exit' TERM; echo began"
        job = site.submit(ContainerJob(site.pause, command=["/busybox", "sh", "-c", f"{script}; sleep 600 & wait"]))
        eventually(lambda: "began" in job.logs())
        site.kubectl("delete", "rolebinding", "covey")
        try:
            waiting = site.submit("print('ran')")
            eventually(lambda: "forbidden" in (waiting.reason or ""))
        finally:
            site.kubectl("apply", "-f", REPOSITORY / "deploy/coordinator/access.yaml")
        site.evict(site.cluster.job(job.id)["nodes"][0])
        for one in (job, waiting):
            one.wait(60)
        assert (job.logs().count("began"), job.logs().count("saved"), waiting.logs().count("ran")) == (1, 1, 1)

    def test_a_quota_holds_a_job_up_and_a_pod_that_is_not_made_leaves_no_secret(self, site, monkeypatch):
        monkeypatch.setenv("KUBECONFIG", site.env["KUBECONFIG"])
        engine = EngineSettings(image=site.image).open(EngineName.KUBERNETES, "other")
        pledge = PilotBinding(
            job="j", engine="kubernetes", claim="c", berth=ReplicaResources(cpu=1, memory=0, gpus=0, accelerator=None)
        )
        ticket = Ticket(server="", kind="custom", pledge=pledge, credentials={}, has_image=False, patience=None)
        site.kubectl("create", "quota", "none", "--hard=pods=0")
        try:
            eventually(lambda: site.kubectl.items("resourcequotas")[0]["status"].get("used"))
            with pytest.raises(Unavailable, match="exceeded quota"):
                engine.start(Claim(ticket, Scheduling(), None, None))
            assert not site.held()
            job = site.submit("")
            eventually(lambda: "exceeded quota" in (job.reason or ""))
        finally:
            site.kubectl("delete", "quota", "none")

    def test_with_no_coordinator_the_outputs_come_back_and_no_pod_stays(self, site, covey):
        covey.write("job.py", "import os; open(os.environ['AIP_MODEL_DIR'] + 'made', 'w').write('here')")
        covey("submit", "job.py", "--engine=kubernetes", "--cpu=0.1", "--out=out", env=site.env)
        assert ((covey.folder / "out/model/made").read_text(), site.held()) == ("here", [])
        config = (site.kubectl.folder / "covey").read_text().replace(":6443", ":6444")
        env = site.env | {"KUBECONFIG": str(covey.write("config", config))}
        said = covey("launch", "--engine=kubernetes", "--out=out", "--resume", "job.py", env=env, status=2).stderr
        assert "cannot be reached" in said
        assert "out has no checkpoint of elastic.State" in said

    def test_the_manifests_give_a_coordinator_that_runs_pods_and_nodes_that_join(self, site, covey):
        """The overlay makes up for this cluster's lack of DNS, services and storage."""
        shutil.copytree(REPOSITORY / "deploy", covey.folder / "deploy")
        data = covey.folder / "data"
        data.mkdir(0o777)
        data.chmod(0o777)
        variables = {"COVEY_ADVERTISE": HOST, "KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": "6443"}
        container = {
            "name": "coordinator",
            "env": [{"name": name, "value": value} for name, value in variables.items()],
        }

        def apply(part, name, pod, **generated):
            spec = {"volumeClaimTemplates": None, "template": {"spec": pod}}
            patch = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec}
            images = [{"name": "covey", "newName": site.image.removesuffix(":1"), "newTag": "1"}]
            overlay = {"resources": [f"deploy/{part}"], "images": images, "patches": [{"patch": json.dumps(patch)}]}
            covey.write("kustomization.yaml", json.dumps(overlay | generated))
            site.kubectl("apply", "-k", covey.folder)

        pod = {
            "hostNetwork": True,
            "containers": [container],
            "volumes": [{"name": "data", "hostPath": {"path": str(data)}}],
        }
        apply("coordinator", "covey", pod, configMapGenerator=[{"name": "covey", "literals": [f"image={site.image}"]}])
        eventually(lambda: (data / "coordinator/address").exists(), 90)
        env = {
            "COVEY_SERVER": f"https://{HOST}:8642",
            "COVEY_TOKEN": (data / "coordinator/admin.token").read_text().strip(),
        }
        token = covey("token", "create", "--role=node", env=env).stdout.strip()
        secret = {"name": "covey-node", "literals": [f"COVEY_SERVER={env['COVEY_SERVER']}", f"COVEY_TOKEN={token}"]}
        apply("nodes", "covey-node", {"volumes": [{"name": "data", "emptyDir": {}}]}, secretGenerator=[secret])
        script = covey.write("job.py", "print('ran in a pod')")
        assert "ran in a pod" in covey("submit", script, "--engine=kubernetes", "--cpu=0.1", env=env).stderr
        with Link(*env.values()) as link:
            eventually(
                lambda: {node["name"] for node in link.call("GET", "/v1/nodes")} == {"covey-node-0", "covey-node-1"}
            )
        site.check_clear()
        site.kubectl("delete", "statefulsets", "--all", "--wait=false")
