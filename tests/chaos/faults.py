"""Dealing out faults from a shuffled deck, and undoing each when its time is up."""

import functools
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.chaos import damage
from tests.chaos.repairs import Repairs
from tests.chaos.testbed import COORDINATOR

HOST_ROLES = (COORDINATOR, "node", "device")
_ROLES = (*HOST_ROLES, "leader", "task worker", "launcher", "elastic worker", "warm parent", "spare", "replica")
_DECK = [
    *((verb, role) for verb in ("kill", "freeze") for role in (*_ROLES, "keeper")),
    *(("kill", role) for role in ("leader", "task worker", "task worker", "replica", "keeper", "keeper")),
    ("terminate", "node"),
    *[("cut", "link"), ("stall", "link"), ("tear", "link")] * 2,
    ("cancel", "job"),
    *(("flip", target) for target in (*damage.TARGETS, damage.OUTPUT)),
    *(("fill", role) for role in (*HOST_ROLES, "node")),
]
VERBS = list(dict.fromkeys(verb for verb, _ in _DECK))
_ROOM_BYTES = (0, 0, 8 << 10, 160 << 10)  # on a full disk: none, or enough for small writes, or for part of a large one
_RECENT_JOBS = 30  # whose files may be damaged, once they have ended
_SHORTEST_SECONDS = 0.3
_LEADERS_FACTOR = 4  # since a frozen one is replaced only after a minute


def deck_of(names):
    """The cards that are named, by their verbs or as `verb:victim`."""
    return [card for card in _DECK if card[0] in names or ":".join(card) in names]


class Outage(NamedTuple):
    host: str | None
    target: object
    until: float
    mend: Callable[[], object]
    may_end: Callable[[], bool] = lambda: True


class Faults:
    """For one thread. The seed decides the cards and the lengths of outages; who can be hit depends on timing."""

    def __init__(self, testbed, findings, jobs, rng, longest, deck):
        self._testbed, self._findings, self._jobs, self._rng, self._longest = testbed, findings, jobs, rng, longest
        self._deck, self._hand, self._spared = deck, [], set()
        self._repairs, self._setups = Repairs(testbed, findings), testbed.setups
        self.outages = []

    def deal(self):
        """Play the first card that has a victim, if there is one."""
        residents, files = functools.cache(self._testbed.residents), functools.cache(self._stored_files)
        for _ in range(2):
            for card in self._hand:
                if victims := self._victims(*card, residents, files):
                    self._hand.remove(card)
                    return self._play(*card, victims[int(self._rng.random() * len(victims))])
            self._hand = [*dict.fromkeys(self._hand), *self._rng.sample(self._deck, len(self._deck))]
        return None

    def mend(self, everything=False):
        for host in self.troubled_hosts():  # again and again, for the jobs that have begun since
            self._strike(host)
        for outage in list(self.outages):
            if (everything or time.monotonic() >= outage.until) and outage.may_end():
                with suppress(psutil.NoSuchProcess):
                    outage.mend()
                self.outages.remove(outage)
                self._findings.note(f"mended {outage.target}")
        for name in self._testbed.hosts:
            if self._testbed.hosts[name].poll() is not None and name not in self._busy():
                self._strike(name)
                self._repairs.attend(name)
            if self._setups != self._testbed.setups:  # every host has been started anew
                self._setups = self._testbed.setups
                self.outages = [outage for outage in self.outages if outage.target not in self._testbed.hosts]

    def troubled_hosts(self):
        return {outage.host for outage in self.outages}

    def _busy(self):
        return [outage.target for outage in self.outages]

    def _stored_files(self):
        jobs = [job for job in list(self._jobs) if not job.is_lost]
        jobs = [*jobs[-_RECENT_JOBS:], *(job for job in jobs if not job.has_ended)]
        return list(damage.stored_files(self._testbed.folders, jobs))

    def _victims(self, verb, role, residents, files):
        """`residents` and `files` are functions, since they take their time."""
        if verb == "flip":
            families = defaultdict(list)
            for file in files():
                if file.target == role:
                    families[file.family].append(file)
            return self._rng.choice(list(families.values())) if families else []
        if verb == "fill":
            names = {COORDINATOR: [COORDINATOR], "node": self._testbed.names, "device": self._testbed.devices}[role]
            return [disk for name in names if (disk := f"the disk of {name}") not in self._busy()]
        if role == "job":
            return [job for job in list(self._jobs) if job.may_be_cancelled]
        if role == "link":
            return [link for name in self._testbed.relays if (link := f"the link of {name}") not in self._busy()]
        return self._processes(role, residents())

    def _processes(self, role, residents):
        busy = self._busy()
        if role in HOST_ROLES:  # and not a fork of one that is about to become a keeper
            pids = {host.pid for name, host in self._testbed.hosts.items() if name not in busy}
            residents = [one for one in residents if one.process.pid in pids]
        busy = {one.process for one in busy if hasattr(one, "process")} | self._spared
        return [one for one in residents if one.role == role and one.process not in busy]

    def _play(self, verb, role, victim, is_counted=True):
        longest = self._longest * (_LEADERS_FACTOR if role == "leader" else 1)
        seconds = _SHORTEST_SECONDS * (longest / _SHORTEST_SECONDS) ** self._rng.random()
        owners = [job for job in list(self._jobs) if hasattr(victim, "is_of") and victim.is_of(job)]
        before = len(self.outages)
        with suppress(psutil.NoSuchProcess, _Missed):
            getattr(self, f"_{verb}")(victim, time.monotonic() + seconds)
            for job in owners if hasattr(victim, "process") else ():
                job.hits[victim.host] += 1
            if is_counted:
                self._findings.count(self._findings.faults, (verb, role))
            whose, lasting = "".join(f" of {job}" for job in owners), f" for {seconds:.1f} s"
            self._findings.note(f"{verb} {victim}{whose}{lasting * (len(self.outages) > before and verb != 'flip')}")

    def _strike(self, host, ends=False):
        """Tell the jobs under way what their host goes through."""
        for job in list(self._jobs):
            if not job.has_ended:
                job.troubled.add(host)
                job.starved |= {host} if self._testbed.is_full(host) else set()
                job.restarts += ends and host == COORDINATOR

    def _kill(self, victim, until, number=signal.SIGKILL):
        if victim.role == "keeper":  # a tree whose guard and keeper are both killed is out of the supervisor's reach
            kin = [victim.process.parent(), *victim.process.children()]
            self._spared |= {one.process for one in self._testbed.residents() if one.role == "keeper"} & set(kin)
        victim.process.send_signal(number)
        if victim.role in HOST_ROLES:
            self._strike(victim.host, ends=True)
            name, old = victim.host, self._testbed.hosts[victim.host]
            restart, is_gone = lambda: self._testbed.start_host(name), lambda: old.poll() is not None
            self.outages.append(Outage(name, name, until, restart, is_gone))

    def _terminate(self, victim, until):
        self._kill(victim, until, signal.SIGTERM)

    def _freeze(self, victim, until):
        victim.process.suspend()
        self.outages.append(Outage(victim.host, victim, until, victim.process.resume))

    def _cut(self, link, until):
        relay = self._testbed.relays[name := link.split()[-1]]
        relay.is_down = True
        self.outages.append(Outage(name, link, until, lambda: setattr(relay, "is_down", False)))

    def _stall(self, link, until):
        """Neither end is told, and what was sent meanwhile arrives late."""
        relay = self._testbed.relays[name := link.split()[-1]]
        relay.flowing.clear()
        self.outages.append(Outage(name, link, until, relay.flowing.set))

    def _tear(self, link, _):
        """One connection, in the middle of a request or of an answer."""
        relay, way = self._testbed.relays[link.split()[-1]], self._rng.choice(["up", "down"])
        relay.cut_at[way].append(relay.moved[way] + self._rng.randrange(20_000))

    def _cancel(self, job, _):
        job.is_doomed = True

    def _fill(self, disk, until):
        self._testbed.fill(name := disk.split()[-1], self._rng.choice(_ROOM_BYTES))
        self._strike(name, ends=True)  # a server function that cannot write is started again
        self.outages.append(Outage(name, disk, until, lambda: self._testbed.free(name)))

    def _flip(self, file, _):
        """Much is read only at a start. So half of the time, the process that would read the file is killed first."""
        job = file.job
        if self._rng.random() < 0.5 and (reader := self._reader_of(file)):
            self._play("kill", reader.role, reader, is_counted=False)
        if not (flip := damage.Flip.make(file, self._rng)):
            raise _Missed
        self._testbed.flips.append(flip)
        for one in filter(flip.hits, list(self._jobs)):
            one.flips.append(flip)
        if job and job.may_be_pulled_again:
            job.pull_again()

    def _reader_of(self, file):
        residents, job = self._testbed.residents(), file.job
        if not job:
            hosts, roles = {file.host}, HOST_ROLES
        elif "run" in file.path.parts and not job.has_ended:
            return next((one for one in self._processes("leader", residents) if one.is_of(job)), None)
        elif file.target == "checkpoint":  # which a node fetches when the job comes to it
            hosts, roles = {one.host for one in residents if one.is_of(job)}, ["node"]
        else:
            return None
        return next((one for role in roles for one in self._processes(role, residents) if one.host in hosts), None)


class _Missed(Exception):
    """The victim was gone."""
