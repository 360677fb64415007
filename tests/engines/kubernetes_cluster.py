"""A real Kubernetes with one node, which runs real pods. It has no DNS, and no services."""

import json
import os
import secrets
import ssl
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing, contextmanager, suppress
from http.client import HTTPSConnection
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.engines.island import Daemons, eventually, needs

HOST = "10.78.0.1"  # at which pods reach the tests
REPOSITORY = Path(__file__).parents[2]
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "containerd")

# The kubelet and containerd take themselves for the machine's owners. So they get their own cgroups below ours, their
# own /run and /var, and copies of the kernel settings that the kubelet would change.
_SCRIPT = """
mount -t tmpfs none /run; mount --bind var/lib /var/lib; mount --bind var/log /var/log
mkdir /var/lib/containerd; mount -t tmpfs none /var/lib/containerd
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys \\
    kernel/keys/root_maxbytes; do
  cp /proc/sys/$setting $(basename $setting); mount --bind $(basename $setting) /proc/sys/$setting
done
grep ' cgroup2\\? ' /proc/mounts >cgroups
umount --recursive /sys/fs/cgroup; mount -t sysfs none /sys; mount -t tmpfs none /sys/fs/cgroup
while read -r _ path type options _; do mkdir -p $path; mount -t $type -o $options none $path; done <cgroups
mount --make-rshared /
hostname localhost
ip link add cni0 type bridge; ip address add {host}/24 dev cni0; ip link set cni0 up
openssl genrsa -out accounts.key 2048

export GOGC=400
etcd --unsafe-no-fsync >etcd.log 2>&1 &
containerd --config containerd.toml >containerd.log 2>&1 &
kube-apiserver --etcd-servers=http://localhost:2379 --bind-address={host} --cert-dir=. --token-auth-file=tokens.csv \\
  --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://{host} \\
  --watch-cache=false --enable-priority-and-fairness=false \\
  --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key >api.log 2>&1 &
until grep -qs 'Serving securely' api.log; do sleep 0.1; done
until kubectl --kubeconfig=admin get --raw=/readyz >/dev/null 2>&1; do sleep 0.3; done
kube-scheduler --kubeconfig=admin --leader-elect=false --secure-port=0 >scheduler.log 2>&1 &
kube-controller-manager --kubeconfig=admin --leader-elect=false --secure-port=0 --flex-volume-plugin-dir=flex \\
  --controllers=nodelifecycle,resourcequota,root-ca-cert-publisher,serviceaccount,statefulset,garbagecollector \\
  --service-account-private-key-file=accounts.key --root-ca-file=apiserver.crt >controllers.log 2>&1 &
kubelet --kubeconfig=admin --config=kubelet.json --node-ip={host} >kubelet.log 2>&1 &
wait
"""
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": 20_000,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/flex",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
}


class Kubernetes:
    def __init__(self, folder):
        self.folder, self.token = folder, secrets.token_hex(16)

    def __call__(self, *arguments, check=True, input=None):
        argv = [
            "kubectl",
            f"--kubeconfig={self.folder}/admin",
            f"--cache-dir={self.folder}/cache",
            *map(str, arguments),
        ]
        done = subprocess.run(argv, capture_output=True, text=True, input=input)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def items(self, path):
        """kubectl takes a hundred times as long."""
        trust = ssl.create_default_context(cafile=self.folder / "apiserver.crt")
        with closing(HTTPSConnection(HOST, 6443, context=trust)) as api:
            api.request("GET", f"/api/v1/{path}", headers={"Authorization": f"Bearer {self.token}"})
            return json.load(api.getresponse())["items"]

    def ours(self, kind="pods"):
        return [one["metadata"]["name"] for one in self.items(f"{kind}?labelSelector=covey/owner")]

    def is_ready(self):
        with suppress(OSError, KeyError):
            is_open = [node["spec"].get("taints") for node in self.items("nodes")] == [None]
            return is_open and self.items("namespaces/default/serviceaccounts")
        return False

    def write_config(self, name, token):
        cluster = {"server": f"https://{HOST}:6443", "certificate-authority": str(self.folder / "apiserver.crt")}
        config = {"apiVersion": "v1", "kind": "Config", "current-context": "it"}
        for kind, fields in (
            ("cluster", cluster),
            ("user", {"token": token}),
            ("context", {"cluster": "it", "user": "it"}),
        ):
            config[f"{kind}s"] = [{"name": "it", kind: fields}]
        (self.folder / name).write_text(json.dumps(config))
        return self.folder / name


def covey_layer(folder):
    """What deploy/Containerfile adds to its base. It comes from our own environment, which is compiled already."""
    (folder / "covey").write_text("#!/usr/bin/python3\nfrom covey.cli import main\nmain()\n")
    (folder / "covey").chmod(0o755)
    subprocess.run([sys.executable, "-c", "from kubernetes.client import CoreV1Api"], check=True)  # uv compiles nothing
    tops = {"covey": REPOSITORY / "src/covey"}
    for package in _needed_by("covey", "kubernetes") - {"covey"}:
        found = metadata.distribution(package)
        tops |= {file.parts[0]: found.locate_file(file.parts[0]) for file in found.files}
    with tarfile.open(folder / "covey.tar", "w") as tar:
        for name in tops.keys() - {"..", "__pycache__"}:
            tar.add(tops[name], f"usr/lib/python3/dist-packages/{name}", filter=_if_used)
        tar.add(folder / "covey", "usr/bin/covey")
        tar.add("/bin/busybox")
    return folder / "covey.tar"


def _needed_by(package, extra=""):
    needs = map(Requirement, metadata.requires(package) or ())
    names = [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {package}.union(*map(_needed_by, names))


def _if_used(entry):
    return None if entry.name.endswith(("/tests", "/kubernetes/aio", ".pyi")) else entry


@contextmanager
def started(pause):
    needs(*_PROGRAMS, "/usr/lib/cni/bridge", "/bin/busybox")
    with tempfile.TemporaryDirectory(prefix="covey-") as name, _own_cgroups(Path(name).name) as enter:
        folder = Path(name)
        kubernetes = Kubernetes(folder)
        for part in ("var/lib", "var/log", "cni"):
            (folder / part).mkdir(parents=True)
        addresses = {"type": "host-local", "subnet": "10.78.0.0/24", "gateway": HOST}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "ipam": addresses}]}
        (folder / "cni/pods.conflist").write_text(json.dumps(network))
        (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder, pause=pause))
        (folder / "kubelet.json").write_text(json.dumps(_KUBELET))
        (folder / "tokens.csv").write_text(f"{kubernetes.token},admin,admin,system:masters\n")
        (folder / "start").write_text(_SCRIPT.format(host=HOST))
        kubernetes.write_config("admin", kubernetes.token)
        kubernetes.daemons = Daemons(folder, f"{enter}; exec unshare --cgroup sh -e start")
        with closing(kubernetes.daemons):
            eventually(kubernetes.is_ready, 120)
            yield kubernetes


@contextmanager
def _own_cgroups(name):
    """Give the shell command that enters them."""
    groups = []
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path("/sys/fs/cgroup", controller.removeprefix("name=") or "unified", path[1:], name)
            groups.append(group)
            group.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems") * (controller == "cpuset"):
                (group / setting).write_text((group.parent / setting).read_text())
        yield "; ".join(f"echo 0 >{group}/cgroup.procs" for group in groups)
    finally:
        for inner in [inner for group in groups for inner, _, _ in os.walk(group, topdown=False)]:
            with suppress(OSError):
                Path(inner).rmdir()
