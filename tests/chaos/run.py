"""The chaos run: keep jobs going, deal out faults, let the jobs finish, and shut down."""

import itertools
import random
import threading
import time

from covey.protocol.client.link import Unavailable
from tests.chaos import watch
from tests.chaos.faults import HOST_ROLES, Faults
from tests.chaos.federated_kinds import Device, Federated, Flower, Private, Secure
from tests.chaos.kinds import Custom, Elastic, Sharded

KINDS = {kind.kind: kind for kind in (Federated, Secure, Private, Device, Flower, Elastic, Sharded, Custom)}
_TICK_SECONDS, _LOOK_SECONDS = 0.05, 2.0
_LULL_SECONDS = 75.0  # a job that has not moved for so long gets calm, or the next fault might hide that it is stuck
_STUCK_SECONDS = 150.0  # of that calm


class Run:
    def __init__(self, testbed, findings, seed, longest, deck):
        self._testbed, self._findings, self._seed = testbed, findings, seed
        self.jobs, self._roles, self._moved = [], set(), {}
        self._faults = Faults(testbed, findings, self.jobs, random.Random(f"{seed} faults"), longest, deck)
        self._leftovers, self._looked = watch.Leftovers(findings), time.monotonic()
        self._is_last, self._stop = threading.Event(), threading.Event()

    def play(self, kinds, length, faults, minutes, pause):
        """Each of `kinds` has a lane, in which one job follows another."""
        lanes = [threading.Thread(target=self._feed, args=(*lane, length), daemon=True) for lane in enumerate(kinds)]
        testbed, findings, pauses = self._testbed, self._findings, random.Random(f"{self._seed} pauses")
        revoked = testbed.api("POST", "/v1/tokens", {"role": "admin"})
        testbed.api("DELETE", f"/v1/tokens/{revoked['id']}")
        doors = watch.Doors(findings, testbed.port, testbed.api("GET", "/openapi.json"), revoked["token"])
        try:
            for thread in (*lanes, threading.Thread(target=self._knock, args=[doors], daemon=True)):
                thread.start()
            self._pass(_STUCK_SECONDS, until=lambda: any(job.trail() for job in list(self.jobs)))
            due = time.monotonic()
            while findings.faults.total() < faults and findings.seconds < 60 * minutes:
                due += pauses.expovariate(1 / pause)
                self._faults.deal()
                self._pass(max(due - time.monotonic(), _TICK_SECONDS))
                due = max(due, time.monotonic() - pause)  # so that a lull is not made up for
                if not self.is_moving():
                    return
            self._is_last.set()
            findings.note("no more faults; the last jobs finish", aloud=True)
            self._faults.mend(everything=True)
            while any(lane.is_alive() for lane in lanes) or any(job.is_followed for job in self.jobs):
                self._pass(1)
                if not self.is_moving():
                    return
            self._wind_up()
        finally:
            self._stop.set()
            watch.check_informers(findings, testbed.informers_report, self._roles)

    def _feed(self, lane, kind, length):
        for number in itertools.count():
            self._testbed.is_open.wait()
            name = f"{kind.kind}-{lane}-{number}"
            job = kind(self._testbed, self._findings, name, random.Random(f"{self._seed} {name}"), self._stop, length)
            self.jobs.append(job)
            job.follow(job.live)
            if self._is_last.is_set() or self._stop.is_set():
                return

    def _knock(self, doors):
        """On a thread of its own, or a slow coordinator would hold up the faults."""
        while not self._stop.wait(_LOOK_SECONDS):
            if self._testbed.server.poll() is None:  # or the port is not ours
                doors.knock(20)

    def _pass(self, seconds, until=lambda: False):
        """Let time pass, and keep watch. Return whether `until` came true."""
        end = time.monotonic() + seconds
        while not (is_over := until()) and time.monotonic() < end:
            time.sleep(_TICK_SECONDS)
            self._faults.mend()
            if (since := time.monotonic() - self._looked) > _LOOK_SECONDS:
                self._look(since)
                self._looked = time.monotonic()
        return is_over

    def _look(self, seconds):
        self._testbed.bury_orphans()
        residents = self._testbed.residents()
        self._roles |= {resident.role for resident in residents}
        self._leftovers.look(residents, list(self.jobs), self._faults.troubled_hosts(), seconds)
        watch.check_connections(self._findings, residents)

    def is_moving(self):
        """If a job has stalled, mend everything, and wait for it to move again."""
        if not (stalled := self._stalled()):
            return True
        self._findings.note(f"a lull, for {', '.join(map(str, stalled))}", aloud=True)
        self._faults.mend(everything=True)
        if self._pass(_STUCK_SECONDS, until=lambda: not stalled & self._stalled()):
            return True
        left = self._testbed.residents()
        for job in stalled & self._stalled():
            processes = ", ".join(str(one) for one in left if one.is_of(job)) or "no processes"
            if job.has_ended:
                job.violate(6, "it has ended, but fetching its outputs does not")
            else:
                job.violate(6 if job.flips else 1, f"it is stuck, {job.state}, with {processes}: {job.reason}")
        return False

    def _stalled(self):
        """The jobs that have for long got no further than ever before."""
        now, waiting = time.monotonic(), [job for job in list(self.jobs) if job.is_followed]
        for job in waiting:
            reached = max((note.step for note in job.trail() if note.event == "step"), default=-1)
            if job not in self._moved or (job.pulls, reached) > self._moved[job][0]:
                self._moved[job] = (job.pulls, reached), now
        return {job for job in waiting if now - self._moved[job][1] > _LULL_SECONDS}

    def _wind_up(self):
        testbed, findings = self._testbed, self._findings

        def others():
            return [one for one in testbed.residents() if one.role not in HOST_ROLES]

        self._pass(_STUCK_SECONDS, until=lambda: not self._faults.outages and self._is_answering())
        watch.check_listing(findings, [job for job in self.jobs if job.id and not job.is_lost], testbed.listed_jobs())
        self._pass(watch.LINGER_SECONDS, until=lambda: not others())
        watch.check_gone(findings, others(), "every job has ended")
        for name, host in reversed(testbed.hosts.items()):
            host.terminate()
            host.wait(_STUCK_SECONDS)
            watch.check_log(findings, name, testbed.whole_log(name))
        watch.check_gone(findings, testbed.residents(), "the cluster has been shut down")

    def _is_answering(self):
        try:
            return self._testbed.online() >= set(self._testbed.names)
        except Unavailable:
            return False
