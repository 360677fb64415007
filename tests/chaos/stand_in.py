"""What the tests of the chaos run's checks use in place of a cluster, and how they read the verdicts."""

from types import SimpleNamespace


class StandIn:
    """A testbed whose hosts have folders, but no processes."""

    def __init__(self, covey):
        self.covey, self.names, self.devices = covey, ["n0", "n1", "n2"], ["d0", "d1", "d2"]
        self.folders = {name: covey.folder / name for name in ("coordinator", "n0", "n1")}
        self.hosts, self.flips, self.setups, self.started = {}, [], 0, []
        self.full, self.filled_while_starting, self._logs = set(), set(), {}

    def end(self, name, last_words):
        self.hosts[name], self._logs[name] = SimpleNamespace(returncode=1, poll=lambda: 1), last_words

    def log_of_last_start(self, name):
        return self._logs[name]

    def start_host(self, name):
        self.started.append(name)

    def start_anew(self):
        self.setups += 1

    def is_full(self, name):
        return name in self.full

    def residents(self):
        return []


def found(findings):
    """The violations since the last call."""
    lines = [f"{promise} {text.rpartition('(None): ')[2]}" for promise, text in findings.violations]
    findings.violations.clear()
    return "\n".join(lines)
