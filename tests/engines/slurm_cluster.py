"""A real Slurm with two nodes. The partition `urgent` pre-empts `main`, and the second node has a pretend GPU."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.engines.island import Daemons, eventually, needs

_SETTINGS = {
    "ClusterName": "covey",
    "SlurmctldHost": "localhost(127.0.0.1)",
    "SlurmUser": "root",
    "AuthInfo": "socket={folder}/munge",
    "StateSaveLocation": "{folder}",
    "SlurmdSpoolDir": "{folder}/%n",
    "SlurmctldPidFile": "{folder}/slurmctld.pid",
    "SlurmdPidFile": "{folder}/%n.pid",
    "SlurmdParameters": "config_overrides",
    "ProctrackType": "proctrack/linuxproc",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 200,
    "GresTypes": "gpu",
    "MailProg": "/bin/true",
    "MessageTimeout": 3,
    "ReturnToService": 2,
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "CANCEL",
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
}
_NODES = """
NodeName=DEFAULT CPUs=2 RealMemory=4000
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 Gres=gpu:1
PartitionName=main Nodes=a,b Default=YES
PartitionName=urgent Nodes=a,b PriorityTier=2
"""
# Slurm looks names up in a way that fails unless there is an address besides 127.0.0.1.
_SCRIPT = """
hostname localhost
ip address add 127.0.0.2/8 dev lo
export SLURM_CONF=$PWD/slurm.conf
mungekey --create --keyfile=key
munged --force --key-file=$PWD/key --socket=$PWD/munge --pid-file=$PWD/pid --seed-file=$PWD/seed --foreground &
until test -S munge; do sleep 0.1; done
slurmd -D -N a &
slurmd -D -N b &
slurmctld -D
"""


class Slurm:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        lines = "".join(f"{name}={value}\n" for name, value in _SETTINGS.items())
        (folder / "slurm.conf").write_text(lines.format(folder=folder) + _NODES)
        (folder / "gres.conf").write_text("NodeName=b Name=gpu File=/dev/null\n")
        self.daemons = Daemons(folder, _SCRIPT)

    def __call__(self, *argv, check=True):
        env = {"PATH": "/usr/bin", **self.env}
        return subprocess.run(argv, env=env, capture_output=True, text=True, check=check).stdout.strip()

    def jobs(self, *filters):
        return self("squeue", "--noheader", "--format=%i", "--sort=i", *filters).split()


@contextmanager
def started():
    needs("slurmctld", "slurmd", "sbatch", "munged")
    with tempfile.TemporaryDirectory(prefix="covey-") as folder, ExitStack() as stack:
        slurm = Slurm(Path(folder))
        stack.callback(slurm.daemons.close)
        Path(folder).chmod(0o755)
        eventually(lambda: slurm("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D", check=False) == "2", 30)
        yield slurm
