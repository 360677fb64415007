import json
from contextlib import closing

import pytest

from covey.node import identity
from covey.node.device.diary import Diary
from tests.devices import fleet_app, traces
from tests.processes import wait_until


class Fleet:
    """Real devices, in a cluster's folder."""

    def __init__(self, cluster):
        self.cluster, self.folder, self.names = cluster, cluster.covey.folder, []

    def enrol(self, *names):
        token = self.cluster.token("node")
        for name in names:
            (self.folder / name).mkdir()
            identity.establish(self.folder / name, self.cluster.url, token, name, lambda go: go(), as_device=True)
        self.names += names
        return self

    def start(self, *names, flags=(), **options):
        for name in names:
            self.names.append(name)
            self.cluster.start_node(name, "--device", *flags, **options)
        return self

    def start_for(self, names, **settings):
        """Submit a job, and then start its devices. One that came first would be told to stay away for seconds."""
        job = self.reached(self.enrol(*names).submit(len(names), **settings))
        self.start(*names)
        return job

    def once(self, name, *flags, url=None, **options):
        """Make one pass, and return it. The device then forgets its retry window, so that the next need not wait."""
        self.cluster.covey(
            "node", "--dir", name, "--device", "--once", "--server", url or self.cluster.url, *flags, **options
        )
        with closing(Diary(self.folder / name / "device.db")) as diary:
            diary.note("window", None)
        return self.passes(name)[-1]

    def passes(self, name):
        return traces.passes(self.folder / name)

    def submit(self, clients, *flags, **settings):
        if not isinstance(clients, int):
            self.cluster.covey.write("sites.toml", "".join(f"[{name}]\n" for name in clients))
        pairs = (f"--set={name}={json.dumps(value)}" for name, value in settings.items())
        who = ("--clients", clients) if isinstance(clients, int) else ("--sites", "sites.toml")
        return self.cluster.submit(fleet_app.__file__, *who, *pairs, *flags)

    def funnels(self, job):
        return self.cluster.api("GET", f"/v1/jobs/{job}/funnels")

    def reached(self, job, round=1):
        wait_until(lambda: any(funnel["round"] == round for funnel in self.funnels(job)), 60)
        return job

    def lines(self, job):
        return [json.loads(line) for line in self.cluster.finish(job)[1].splitlines()]

    def check_order(self):
        for name in self.names:
            for one in self.passes(name) if (self.folder / name / "device.db").exists() else ():
                assert traces.is_in_order(traces.spelled(one)), traces.spelled(one)


@pytest.fixture
def fleet(cluster):
    fleet = Fleet(cluster)
    yield fleet
    fleet.check_order()


@pytest.fixture
def lasting_fleet(lasting_cluster):
    fleet = Fleet(lasting_cluster)
    yield fleet
    fleet.check_order()
