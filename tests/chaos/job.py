"""One job of the chaos run, from its submission to the verdict on it."""

import hashlib
import json
import threading
import time
import traceback
from collections import Counter
from typing import NamedTuple

from covey.core.errors import Damaged
from covey.protocol.client.link import Abandoned, Link, Unavailable, persist
from covey.protocol.states import UNFINISHED
from tests.chaos.damage import says_damaged, says_full
from tests.chaos.testbed import COORDINATOR
from tests.processes import Strays

_LOOK_SECONDS = 0.5


class Note(NamedTuple):
    time: float
    who: str
    event: str
    step: int
    detail: object = None


class Job:
    """A kind of job adds `command`, `saved` and `judge`. `length` shortens it."""

    kind = ""
    is_judged_in_any_state = False  # or else only if it has succeeded

    def __init__(self, testbed, findings, name, rng, stop, length=1):
        self.testbed, self.findings, self.name, self.rng, self._stop = testbed, findings, name, rng, stop
        self.folder = testbed.covey.folder / "jobs" / name
        self.folder.mkdir(parents=True)
        (self.folder / "trail").touch()
        if rng.random() < 0.5:
            Strays(self.folder / "strays")
        self.length, self._setups = length, testbed.setups
        self.id = self.state = self.reason = None
        self.is_followed, self.pulls = True, 0
        self.pulled = None  # the folder with all its outputs, once it has succeeded
        self._last_pull = None  # the folder, and what the command said if it failed
        self.is_doomed = False
        self.hits = Counter()  # faults dealt to its own processes, by host
        self.restarts = 0  # faults that have ended the coordinator, or filled its disk, while the job ran
        self.troubled = set()  # the hosts that had an outage meanwhile
        self.starved = set(filter(testbed.is_full, testbed.folders))  # those whose disks were full
        # The damage that has hit it: in its own files, or in those that it shares with all.
        self.flips = [flip for flip in list(testbed.flips) if flip.may_hit_later_jobs]
        self._setbacks = []  # each time that it went back behind what was acknowledged
        self._held = []  # the time, the writer and the step of each checkpoint that the coordinator has shown
        self._may_end_as, self._is_cancelled = {"succeeded"}, False

    def __str__(self):
        return f"{self.name} ({self.id})"

    @property
    def has_ended(self):
        return self.is_lost or (self.state is not None and self.state not in UNFINISHED)

    @property
    def is_lost(self):
        """With the whole cluster, to damage that was named and could not be repaired."""
        return self._setups != self.testbed.setups

    @property
    def may_be_pulled_again(self):
        return self.pulled and not self.is_followed and self.pulls == 1

    @property
    def may_be_cancelled(self):
        return self.id and not (self.has_ended or self.is_doomed)

    def trail(self):
        return [Note(*json.loads(line)) for line in (self.folder / "trail").read_text().split("\n")[:-1]]

    def follow(self, work):
        try:
            work()
        except Exception as error:
            if self.is_lost and self.pulls < 2:
                self.findings.count(self.findings.jobs, (self.kind, "lost with the cluster"))
            elif not (isinstance(error, Abandoned) or self._stop.is_set()):
                self.violate(1, f"it could not be followed to its end\n{traceback.format_exc()}")
        self.is_followed = False

    def live(self):
        self._submit()
        while self.state in UNFINISHED:
            if self.is_doomed and not self._is_cancelled:
                self.cancel()
            shown = self.ask("GET", f"?wait={_LOOK_SECONDS}")
            try:
                self.hold(self.saved(), time.monotonic())
            except Damaged as error:
                if not self.flips:
                    self.violate(6, f"no damage has hit it, and yet: {error}")
            self.state, self.reason = shown["state"], shown["reason"]
        self.findings.note(f"{self} {self.state}: {self.reason}")
        self.conclude(shown["reason"] or "")

    def hold(self, saved, now):
        """What the coordinator has once shown is acknowledged."""
        for who in {who for _, who, _ in self._held}:
            if (step := saved.get(who, 0)) < (before := self._held_by(who, now)):
                self.go_back(f"the coordinator had the checkpoint of {who} at step {before}, and then at {step}")
        self._held += [(now, who, step) for who, step in saved.items() if step > self._held_by(who, now)]

    def conclude(self, reason):
        excuse = ""
        if self.state == "failed" and self.names_damage(reason):
            self.findings.checked(6, "jobs that failed, and named the damage")
            excuse = " by naming the damage"
        elif self.state == "failed" and self.is_past_a_limit(reason):
            excuse = " at a documented limit"
        elif self.state not in self._may_end_as:
            expected = " or ".join(sorted(self._may_end_as))
            self.violate(6 if self.flips else 1, f"it ended as {self.state}, not as {expected}: {reason}")
        self.judge_trail(self.trail())
        self.judge_setbacks()
        if self.state == "succeeded" or self.is_judged_in_any_state:
            self._pull()
            self.judge()
        is_hit = self.state == "succeeded" and any(flip.file.job for flip in self.flips)
        outcome = self.state + excuse + ", though a file of its own was damaged" * is_hit
        self.findings.count(self.findings.jobs, (self.kind, outcome))

    def judge_setbacks(self):
        if self._setbacks and self.names_damage(self.story()):
            self.findings.checked(6, "jobs that went back, and named the damage")
        elif self._setbacks:
            self.violate(6, f"{self._setbacks[0]}, and it named no damage")

    def judge_trail(self, trail):
        for start in (note for note in trail if note.event == "start"):
            self.findings.checked(1, "starts, from no earlier than the coordinator's checkpoint")
            if start.step < (held := self._held_by(start.who, start.time)):
                self.go_back(f"{start.who} went on from step {start.step}, though the coordinator had step {held}")

    def is_past_a_limit(self, reason):
        return False

    def violate(self, promise, text):
        if not self.is_lost:
            self.findings.violate(promise, f"{self}: {text}")

    def go_back(self, text):
        """Only damage excuses it, and only if the job says so, which is known at its end."""
        if self.flips:
            self._setbacks.append(text)
        else:
            self.violate(1, text)

    def names_damage(self, text, host=None):
        """Whether the text names damage that has really hit this job, on that host or on any."""
        return any(flip.is_named_in(text) for flip in list(self.flips) if host in (None, flip.file.host))

    def story(self):
        """All that a user can read of the job."""
        events = [event["message"] for event in self.ask("GET", "/events")]
        return "\n".join([self.reason or "", self.ask("GET", "/log")["text"], *events])

    def ask(self, method, path=""):
        return self._patiently(lambda: self.testbed.api(method, f"/v1/jobs/{self.id}{path}"))

    def outputs(self):
        return {output["name"]: output["digest"] for output in self.ask("GET", "/outputs")}

    def fetch(self, name, digest):
        def attempt():
            with (
                Link(self.testbed.url, self.testbed.admin) as link,
                link.request("GET", f"/v1/jobs/{self.id}/outputs/{name}?digest={digest}") as response,
            ):
                return b"".join(map(bytes, link.pieces(response)))

        content = self._patiently(attempt)
        if hashlib.sha256(content).hexdigest() != digest:  # which is for the client to notice
            raise Damaged(f"{name} does not have its digest")
        return content

    def output(self, name):
        """As `covey pull` has fetched it, or None if there is no such file."""
        folder, said = self._last_pull
        if (folder / name).exists():
            return (folder / name).read_bytes()
        if self.state == "succeeded" and not self._is_named_as_damaged(name, said):
            self.violate(1, f"it has succeeded, and has no {name}")
        return None

    def pull_again(self):
        """After its outputs were damaged, on a thread of its own."""
        self.is_followed = True
        threading.Thread(target=self.follow, args=[self._pull], daemon=True).start()

    def judge_pull(self, folder, status, said):
        """`covey pull` fetches every file as it was written, or fails, names the bad ones and fetches the rest."""
        self.findings.checked(6, "pulls that named the damage" if status else "pulls that gave only true files")
        if status and not (says_damaged(said) and any(flip.file.host == COORDINATOR for flip in self.flips)):
            self.violate(6, f"its outputs could not be pulled: {said}")
        here = _files_in(folder)
        for name, path in here.items():
            if any(flip.is_in(path) for flip in self.flips if flip.file.host == COORDINATOR):
                self.violate(6, f"{name} was pulled with its flipped bit")
        for name, path in (_files_in(self.pulled) if self.pulled else {}).items():
            if name in here and here[name].read_bytes() != path.read_bytes():
                self.violate(6, f"{name} was pulled with other bytes than before")
            elif name not in here and not (status and self._is_named_as_damaged(name, said)):
                self.violate(6, f"{name} was neither pulled nor named as damaged: {said}")

    def _is_named_as_damaged(self, name, said):
        """Or else the list of all the files is."""
        is_list = any(flip.file.path.suffix == ".json" and flip.is_named_in(said) for flip in self.flips)
        return says_damaged(said) and (name in said or is_list)

    def _pull(self):
        self.pulls += 1
        folder = self.folder / f"pulled-{self.pulls}"
        status, _, said = self._command("pull", self.id, "--out", folder)
        self.judge_pull(folder, status, said)
        self._last_pull = folder, said if status else ""
        self.pulled = None if status or self.state != "succeeded" else folder

    def _command(self, *words):
        """Run it again for as long as it says that the coordinator is down or full, as a user would."""

        def attempt():
            command = self.testbed.covey.start(*words, env=self.testbed.env)
            printed, said = command.communicate()
            is_full = says_full(said) and COORDINATOR in self.starved
            if command.returncode and ("error: cannot reach" in said or is_full):
                raise Unavailable("not now")  # it waits out a coordinator only once it has heard from it
            return command.returncode, printed.strip(), said.strip()

        return self._patiently(attempt)

    def _held_by(self, who, moment):
        return max((step for when, writer, step in self._held if writer == who and when <= moment), default=0)

    def _submit(self):
        verb, *words = self.command()
        status, id, said = self._command(verb, "--detach", *words)
        if status:
            raise RuntimeError(said)
        self.id, self.state = id, "queued"
        self.findings.note(f"{self} is submitted")

    def cancel(self):
        state, self._is_cancelled = self.ask("POST", "/cancel")["state"], True
        if state not in UNFINISHED and state != "succeeded":
            self._may_end_as = {"cancelled"}
        elif state in UNFINISHED:
            was_done = any(note.event == "done" for note in self.trail())
            self._may_end_as = {"cancelled", "succeeded"} if was_done else {"cancelled"}

    def _patiently(self, attempt):
        def checked():
            if self.is_lost:
                raise Abandoned("lost")
            return attempt()

        return persist(checked, self._stop, lambda _: None)


def _files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {str(path.relative_to(folder)): path for path in paths}
