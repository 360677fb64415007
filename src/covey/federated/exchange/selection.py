"""Choosing a cohort that meets an `Eligibility`, on a fleet whose clients can be called."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from covey.core.errors import sample
from covey.core.values.nested import Value
from covey.federated.aggregate.collect import Collect
from covey.federated.eligibility import Eligibility, Screen
from covey.federated.exchange.sending import CallSender, CohortCall
from covey.federated.fleet import Cohort, Requirements
from covey.federated.task import Call
from covey.federated.transforms.chain import TransformChain
from covey.protocol.devices.participation import ParticipationHistory, Policy

# So many clients are considered for each that is wanted, and a thousand more.
_CANDIDATES_FOR_EACH = 20


class CohortSelector:
    """Picks eligible clients, and keeps the history of participations that separation and caps depend on."""

    def __init__(self, sender: CallSender) -> None:
        self._sender = sender
        self._settled = defaultdict[int, ParticipationHistory](ParticipationHistory)  # over the turns before `_turn`
        self._turn = 0

    def choose(
        self,
        call: CohortCall,
        eligible: Eligibility,
        pool: Sequence[int],
        wanted: int,
        busy: Collection[int] = (),
        charged: Mapping[int, int] | None = None,
    ) -> tuple[list[int], str]:
        """Return up to `wanted` eligible clients of the pool, and a summary of what ruled others out.

        The choice is sealed, so a round that is played again makes the same. `charged` is the privacy ledger's own
        count of participations.
        """

        def find() -> Value:
            histories, turn, barred = self._histories(), self._sender.commits.turn, Counter[str]()
            for client, count in (charged or {}).items():
                had = histories.get(client, ParticipationHistory())
                histories[client] = had._replace(participations=max(had.participations, count))
            most = min(len(pool), len(histories) + len(busy) + _CANDIDATES_FOR_EACH * wanted + 1000)
            drawn = np.random.default_rng(call.position.cohort_entropy()).choice(len(pool), most, replace=False)
            candidates = []
            for client in (pool[at] for at in drawn.tolist() if pool[at] not in busy):
                history = histories.get(client, ParticipationHistory())
                policy = history.bar(turn, eligible.min_separation, eligible.max_participations)
                if policy:
                    barred[f"by {policy}"] += 1
                else:
                    candidates.append(client)
            if eligible.max_participations:  # the least used go first, so that the cap is reached only by all at once
                candidates.sort(key=lambda client: histories.get(client, ParticipationHistory()).participations)
            chosen: list[int] = []
            while candidates and len(chosen) < wanted:
                size = wanted - len(chosen)
                batch, candidates = candidates[:size], candidates[size:]
                objections = self._screen(call, eligible, batch)
                barred.update(objections.values())
                chosen += (client for client in batch if client not in objections)
            return sorted(chosen), sample([f"{count} {why}" for why, count in barred.most_common()], 4)

        purpose = (call.task, tuple(call.position), wanted, len(pool))
        members, objections = self._sender.once(("cohort", purpose), find)
        return members, objections

    def record(self, clients: Sequence[int]) -> None:
        """Note that these clients take part in the current round."""
        commits = self._sender.commits
        commits.note(_key(commits.turn), [*(commits.noted(_key(commits.turn)) or ()), *clients])

    def _histories(self) -> dict[int, ParticipationHistory]:
        commits = self._sender.commits
        for turn in range(self._turn, commits.turn):
            for client in commits.noted(_key(turn)) or ():
                self._settled[client] = self._settled[client].after(turn)
        self._turn, histories = commits.turn, dict(self._settled)
        for client in commits.noted(_key(self._turn)) or ():
            histories[client] = histories.get(client, ParticipationHistory()).after(self._turn)
        return histories

    def _screen(self, call: CohortCall, eligible: Eligibility, clients: list[int]) -> dict[int, str]:
        check = eligible._call
        if not (check or eligible.min_examples):
            return {}
        step = Screen(eligible.min_examples, eligible.collection, eligible._seconds, check is not None)
        check, cohort = check or Call(call.task, (), {}), Cohort(sorted(clients), 0)
        asked = CohortCall(
            check, TransformChain((step,)), call.position, cohort, None, Collect(), call.deadline, timed=False
        )
        tally = self._sender.tally(replace(asked, is_secret=call.is_secret))
        gathered = tally.gather(Collect())
        self._sender.fleet.forget(tally.versions.values())
        verdicts = {client: result.value for client, result in gathered.value.items() if result.value is not None}
        return {client: f"whose check {why}" for client, why in gathered.failures.items()} | {
            client: "by min_examples" if str(said) == Policy.MIN_EXAMPLES else "by the eligibility task"
            for client, said in verdicts.items()
        }


def requirements_of(eligible: Eligibility) -> Requirements:
    """Put an `Eligibility` in the form that a fleet takes, if it enforces that itself."""
    call, screening = eligible._call, None
    if call:  # a device counts its examples itself, and needs no worker for that
        screening = call.task, TransformChain((Screen(0, None, None, True),)).around(call.args, call.kwargs)
    limits = eligible.min_examples, eligible.min_separation, eligible.max_participations
    return Requirements(*limits, eligible.collection, eligible._seconds, screening)


def _key(turn: int) -> str:
    return f"participants/{turn}"
