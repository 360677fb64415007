"""Running the puppet on a real coordinator."""

import os
import textwrap
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil

from covey.jobs import JobFailed
from tests.processes import living, wait_until

PUPPET = Path(__file__).with_name("puppet.py")


def wheel(folder, source, needs=()):
    with zipfile.ZipFile(path := folder / "puppet-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("puppet.py", source)
        about = "Metadata-Version: 2.1\nName: puppet\nVersion: 1.0\n" + "".join(f"Requires-Dist: {n}\n" for n in needs)
        archive.writestr("puppet-1.0.dist-info/METADATA", about)
        archive.writestr("puppet-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("puppet-1.0.dist-info/RECORD", "")
    return path


class Harness:
    """Submits the puppet to a real coordinator, and watches it."""

    def __init__(self, cluster, job, engine=None):
        self.cluster, self.job, self.engine = cluster, job, engine
        self.mark = f"mark-{os.urandom(8).hex()}"
        self.gates = cluster.covey.folder / self.mark
        self.gates.mkdir(0o755)
        self.submitted = []

    def node(self, name, *flags, env=None, **options):
        env = {**(self.engine.env if self.engine else {}), **(env or {})}
        self.cluster.start_node(name, "--accept=custom", "--cpu=2", *flags, env=env, **options)
        wait_until(lambda: name in self.cluster.online(), 60)

    def submit(self, code, env=None, inputs=None, **options):
        inputs = {"gates": f"file://{self.gates}", **(inputs or {})}
        args, env = [textwrap.dedent(code), self.mark], {"MARK": self.mark, **(env or {})}
        self.submitted.append(self.job.submit(args=args, env=env, inputs=inputs, **options))
        return self.submitted[-1]

    def open(self, gate):
        (self.gates / gate).touch()

    def see(self, job, *texts, seconds=60):
        wait_until(lambda: all(text in job.logs() for text in texts), seconds)

    def end(self, job):
        with suppress(JobFailed):
            job.wait(100, quiet=True)
        return job.state

    def starts(self, job):
        return sorted(line.partition("began ")[2] for line in job.logs().splitlines() if "began " in line)

    def shown(self, job):
        return self.cluster.job(job.id)

    def left(self):
        found = [
            process for process in psutil.process_iter(["cmdline"]) if self.mark in (process.info["cmdline"] or ())
        ]
        return living(found) + (self.engine.containers() if self.engine else [])

    def close(self):
        for job in self.submitted:
            job.cancel()
        assert not self.left()


def aim_at(cluster, monkeypatch):
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
