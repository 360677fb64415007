"""Slurm, through its commands. A claim is a batch job of pilots, so no word of the user's reaches a shell."""

import math
import os
import re
import shlex
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

from covey.core.errors import CoveyError, UsageError
from covey.core.process import variables
from covey.core.storage import places, private_files
from covey.engines.engine import LEAVING_SECONDS, PILOT_BYTES, Claim, ClaimState, ClaimStatus, Engine, EngineRefusal
from covey.protocol.client.link import Unavailable
from covey.protocol.pilots import OUT_OF_TIME, TICKET
from covey.runtimes.execution import tools

_ANSWER_SECONDS = 120.0
_SHORTEST_SECONDS = 300  # so that the signal, which may come a minute early, is not the first thing that it hears
_PASSING = re.compile(
    r"unable to contact|timed out|temporar|try again|connect|zero bytes|standby|MaxSubmit|queue is full|munge", re.I
)
_ENDS = {
    "CANCELLED": (ClaimState.CANCELLED, "was cancelled"),
    "TIMEOUT": (ClaimState.TIMED_OUT, "has reached its time limit"),
    "DEADLINE": (ClaimState.TIMED_OUT, "has passed its deadline"),
    "OUT_OF_MEMORY": (ClaimState.OUT_OF_MEMORY, "was killed by Slurm"),
    "PREEMPTED": (ClaimState.LOST, "was pre-empted"),
    "NODE_FAIL": (ClaimState.LOST, "was lost with its node"),
    "BOOT_FAIL": (ClaimState.LOST, "was lost with its node"),
    "REVOKED": (ClaimState.LOST, "was revoked"),
    "COMPLETED": (ClaimState.LOST, "has ended"),
}
_MISLEADING = re.compile("SLURM_|SQUEUE_|SCANCEL_")
_FOR_SLURM = re.compile("SLURM_(CONF|JWT|CLUSTERS)|SBATCH_|SRUN_")
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING")


class SlurmEngine(Engine):
    """Starts pilots with `sbatch`, and follows them with `squeue`."""

    shares_claims = True

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        missing = [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]
        if missing:
            raise UsageError(f"the engine slurm needs {missing[0]}, which is not on PATH; run this on a login node")
        conf = os.environ.get("SLURM_CONF")
        if conf and not Path(conf).exists():  # sbatch would wait a minute for it
            raise UsageError(f"SLURM_CONF names {conf}, which does not exist")
        self._logs = places.state() / "slurm"

    def own_host(self) -> str:
        return socket.gethostname()

    def start(self, claim: Claim) -> None:
        private_files.private_folder(self._logs)
        self._ask("sbatch", *self.options(claim), **{TICKET: claim.ticket.model_dump_json()})

    def options(self, claim: Claim) -> list[str]:
        """The arguments of `sbatch` for a claim."""
        needs, rules = claim.ticket.pledge.berth, claim.rules
        cpus = math.ceil(needs.cpu)
        each = [f"--ntasks={len(claim.ticket.credentials)}", f"--cpus-per-task={cpus}"]
        each += [f"--gpus-per-task={needs.gpus}"] * bool(needs.gpus)
        warning, log = min(math.ceil(rules.grace) + LEAVING_SECONDS // 2, 65535), self._logs / f"{claim.name}.log"
        # Slurm signals every process of a step. All but the pilot ignore SIGURG.
        options = [f"--job-name={self._prefix}{claim.name}", *each, f"--signal=URG@{warning}", "--no-kill"]
        options += ["--export=ALL", "--chdir=/", f"--output={str(log).replace('%', '%%')}"]
        options += [f"--{name}={getattr(rules, name)}" for name in ("partition", "account") if getattr(rules, name)]
        if needs.memory:
            options.append(f"--mem-per-cpu={math.ceil((needs.memory + PILOT_BYTES) / cpus / 2**20)}M")
        if claim.seconds is not None:
            options.append(f"--time={math.ceil(max(claim.seconds, warning + _SHORTEST_SECONDS) / 60)}")
        step = ["srun", *each, "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--export=ALL"]
        if "SLURM_JWT" in variables.withheld():  # Slurm's commands need it, and hand on all that they have
            step += ["/usr/bin/env", "-u", "SLURM_JWT"]
        return [*options, f"--wrap=exec {shlex.join([*step, sys.executable, '-P', '-m', 'covey', 'pilot'])}"]

    def look(self) -> dict[str, ClaimStatus]:
        """Ask squeue. squeue knows of a job for five minutes after its end, and needs no accounting."""
        columns = ",".join(f"{name}:|" for name in ("Name", "JobID", "State", "exit_code", "Reason"))
        said = self._ask(
            "squeue", f"--user={os.getuid()}", "--all", "--states=all", "--noheader", f"--Format={columns}"
        )
        rows = re.findall(rf"^{self._prefix}([\w-]+)\|(\d+)\|(\w+)\|(\d{{1,9}})[^|]*\|(.*)\|", said, re.MULTILINE)
        return {claim: self._claim_status(claim, *rest) for claim, *rest in rows}

    def cancel(self, claim: str) -> None:
        self._ask("scancel", f"--user={os.getuid()}", f"--name={self._prefix}{claim}")
        (self._logs / f"{claim}.log").unlink(missing_ok=True)

    def _claim_status(self, claim: str, id: str, state: str, status: str, reason: str) -> ClaimStatus:
        job, log = f"Slurm job {id}", self._logs / f"{claim}.log"
        if state in _RUNNING:
            return ClaimStatus(ClaimState.RUNNING, f"{job} is gone")
        if state in _ENDS:
            return ClaimStatus(_ENDS[state][0], f"{job} {_ENDS[state][1]}", log.exists())
        if state != "FAILED":
            return ClaimStatus(ClaimState.WAITING, f"{job} is {state.lower()}" + f" ({reason})" * (reason != "None"))
        code, signal = divmod(int(status), 256)
        if code == OUT_OF_TIME:
            return ClaimStatus(ClaimState.TIMED_OUT, f"{job} has reached its time limit", log.exists())
        how, said = f"was killed by signal {signal}" if signal else f"exited with status {code}", ""
        with suppress(OSError):
            said = f":\n{tools.last_lines(log.read_text(errors='replace'), 4)}"
        return ClaimStatus(ClaimState.CRASHED, f"{job} {how}{said}", log.exists())

    def _ask(self, *argv: str, **more: str) -> str:
        """Run one of Slurm's commands, and return its output. Raises `Unavailable` or `EngineRefusal`.

        The variables of an allocation that we are in ourselves, or the user's defaults for squeue, would mislead it.
        """
        env = {name: value for name, value in variables.inherited().items() if not _MISLEADING.match(name)}
        env |= {name: value for name, value in os.environ.items() if _FOR_SLURM.match(name)}
        try:
            answer = tools.call(argv, timeout=_ANSWER_SECONDS, env=env | more)
        except CoveyError as error:
            raise Unavailable(f"Slurm cannot be reached: {argv[0]}: {error}") from None
        if not answer.status:
            return answer.text
        said = "; ".join(re.sub(r"^\w+: (error|fatal): ", "", line) for line in answer.text.strip().splitlines()[-3:])
        if argv[0] != "sbatch" or _PASSING.search(said):
            raise Unavailable(f"Slurm is not {'taking jobs' if argv[0] == 'sbatch' else 'answering'}: {said}")
        raise EngineRefusal(f"Slurm has refused it: {said}")
