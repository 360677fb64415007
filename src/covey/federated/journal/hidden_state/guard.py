"""Keeps a resume from going on without something that the app had kept outside `run.state`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from covey.core.errors import sample
from covey.core.values.nested import Value
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.journal.database import Journal, LoopCheckpoint, PendingChanges
from covey.federated.journal.hidden_state import recording, verdict
from covey.federated.journal.hidden_state.generators import GlobalGenerators
from covey.federated.journal.hidden_state.recording import RoundRecording, RoundReplay
from covey.federated.journal.hidden_state.verdict import Replay, VariableChange, VariableKind
from covey.federated.journal.hidden_state.watch import VariableWatch
from covey.federated.journal.run_folder import ResumeRefused, RunFolder, writing
from covey.federated.journal.state import RunStates
from covey.federated.task import Call

logger = logging.getLogger("covey")

_ROUND_OF_NOTICE = 2
_PAUSE_FACTOR = 100  # a round that need not be recorded is, if that takes a hundredth of its time at most
_NOTHING: dict[str, Any] = {"changes": {}, "round": None, "code": None, "calls": [], "generators": {}}


class AlreadyFinished(BaseException):
    """Ends the server function of a finished run, whose last lines would write its files anew from lost variables."""


class HiddenStateGuard:
    """Records one loop's rounds, and on a resume replays the last or refuses, if variables have been lost.

    Make it at the loop's head, once the state is as the last commit left it.
    """

    def __init__(self, folder: RunFolder, states: RunStates, loop: int, committed: int) -> None:
        """`committed` is the number of rounds that the loop has committed."""
        self._folder, self._journal, self._states, self._loop = folder, folder.journal, states, loop
        self._watch = VariableWatch(states)
        self._generators = GlobalGenerators(self._journal, loop)
        note = _noted(self._journal, loop)
        self._note, self._is_noted = note or _NOTHING, note is not None
        self._is_unwatched = bool(committed) and note is None  # format 2 kept no note of the variables
        self._code = self._journal.recall("identity")["code"]  # other code may not understand the recorded results
        self._recording: RoundRecording | None = None
        self._replay: RoundReplay | None = None
        self._unfilled: dict[str, VariableChange] = {}  # caches that have to be filled again with what they held
        self._noticed: set[str] = set()
        self._round_began = time.monotonic()
        self._round_seconds = self._recording_seconds = 0.0

    def begin_replay(self, checkpoint: LoopCheckpoint, total: int) -> tuple[int, Value] | None:
        """If a committed round is to be played again, return it and the state to play it from. This may refuse.

        `total` is the number of rounds that the loop has now.
        """
        lost = self._lost()
        is_over = checkpoint.left_early or checkpoint.round >= total
        unwatched = self._watch.reassigned_arrays(only_read_in_round=not is_over) if self._is_unwatched else []
        is_last = is_over and self._loop == max(self._journal.checkpoints())
        saved = self._folder.saved_model() if (lost or unwatched) and is_last else None
        if saved and saved.is_result:
            raise AlreadyFinished
        self._refuse(unwatched)
        round = self._note["round"]
        is_recorded = round and self._note["code"] == self._code
        if not is_recorded or all(change.kind is VariableKind.LOG for change in lost.values()):
            self._judge(lost, None)
            return None
        # Before the round is played with them: `if score > best` may overwrite a file.
        self._refuse(verdict.deciding(lost))
        self._replay = RoundReplay(self._journal, self._loop, round, self._note["calls"])
        logger.info("playing round %d again from its recorded results, for %s", round, sample(list(lost)))
        self._generators.go_back_to(self._note["generators"])
        return round, self._replay.state_before()

    @property
    def is_replaying(self) -> bool:
        """Whether a committed round is being played again from its recording."""
        return self._replay is not None

    def end_replay(self, has_same_end: bool) -> None:
        """Refuse to go on, unless the round has brought back all the variables that matter."""
        replay, self._replay = self._replay, None
        assert replay
        self._watch.end_replay()
        self._generators.go_back_to(self._generators.committed)
        self._judge(self._lost(), Replay(replay.has_same_first_call, replay.has_same_calls and has_same_end))

    def begin_round(self, round: int) -> None:
        """Start to record the round, if a resume may have to play it again, or no commit has the state before it."""
        self._recording, self._round_began = None, time.monotonic()
        if round == 1 or self._is_worth_recording():
            self._recording_seconds = 0.0
            with self._writing():
                self._recording = RoundRecording(self._journal, self._states.snapshot())

    def state_before_round(self) -> Value | None:
        """The snapshot of the state that the round under way began with, if it is being recorded."""
        return self._recording.state_before() if self._recording else None

    def exchange(self, call: Call, clients: object, carry_out: Callable[[], Gathered]) -> Gathered:
        """Carry out one of the round's exchanges and record it, or answer it from the record."""
        if not self._watch.is_idle:
            self._watch.see_arguments((*call.args, *call.kwargs.values()))
        if self._replay:
            return self._replay.answer(call.task, recording.digest_of(call, clients), carry_out)
        if not self._recording or self._watch.is_idle:
            return carry_out()
        digest = recording.digest_of(call, clients)
        try:
            gathered = carry_out()
        except RoundFailed as error:
            self._recording.add_failure(call.task, digest, error)
            raise
        with self._writing():
            self._recording.add_result(call.task, digest, gathered)
        return gathered

    def end_round(self, round: int, changes: PendingChanges) -> None:
        """Add the variables that have changed to what commits with the round, and its record in place of the last."""
        self._round_seconds = time.monotonic() - self._round_began
        if not self._watch.is_idle:
            self._watch.end_round(is_recorded=self._recording is not None)
        if self._is_unwatched:
            self._refuse(verdict.carried_before(self._watch.changes))
            self._is_unwatched = False
        if self._unfilled:
            self._check_caches()
        self._folder.outside_state |= verdict.at_risk(self._watch.changes)
        if round >= _ROUND_OF_NOTICE and self._watch.moving:
            self._give_notice()
        does_record_last = self._does_record_last()
        kept, self._recording = self._recording if self._carried() and not does_record_last else None, None
        note = (self._note if does_record_last else _NOTHING) | {"changes": self._watch.changes | self._unfilled}
        if kept:
            note |= {"round": round, "code": self._code, "calls": kept.calls, "generators": self._generators.committed}
        self._generators.end_round(changes)
        if self._is_noted and note == self._note:
            return
        self._is_noted = True
        if self._note["round"] and not does_record_last:
            changes.exchanges |= dict.fromkeys(
                recording.keys_of(self._loop, self._note["round"], len(self._note["calls"]))
            )
        if kept:
            changes.exchanges |= zip(recording.keys_of(self._loop, round, len(kept.calls)), kept.spools, strict=True)
        self._note = changes.notes[_key(self._loop)] = note

    def _give_notice(self) -> None:
        """Warn of variables outside the state while little training is spent, not only when a resume is refused."""
        moving = {name: self._watch.changes[name] for name in self._watch.moving - self._noticed}
        scalars = [name for name, change in moving.items() if change.kind is VariableKind.SCALARS]
        names = {*verdict.carried_before(moving), *(name for name in scalars if moving[name].is_read_in_round)}
        if names:
            self._noticed |= names
            logger.info(
                "the rounds change %s outside run.state, so a resume may be refused; keep that in %s",
                sample(sorted(names)),
                self._proper_place,
            )

    def _does_record_last(self) -> bool:
        """Whether the round on record can stay there, since the loop carries only scalars that no later one has set."""
        carried = self._carried()
        if not (carried and self._note["round"]) or self._unfilled or carried.keys() & self._watch.moving:
            return False
        are_scalars = all(change.kind in (VariableKind.SCALARS, VariableKind.FLAG) for change in carried.values())
        return are_scalars and not self._watch.may_write_files

    def _check_caches(self) -> None:
        """Refuse if one has been filled with anything else than it held at the resume's commit."""
        initial, now = self._watch.initial_digests(), self._watch.digests(self._unfilled)
        filled = {name: self._unfilled.pop(name) for name in now if now[name] != initial.get(name)}
        self._refuse([name for name, change in filled.items() if now[name] != change.digest])

    def _carried(self) -> dict[str, VariableChange]:
        return {name: change for name, change in self._watch.changes.items() if change.kind is not VariableKind.LOG}

    def _is_worth_recording(self) -> bool:
        """Whether to record the round. Only a quick one is skipped, in a loop whose scalars have changed just once."""
        if self._watch.is_idle:
            return False
        carried = self._carried()
        if self._watch.is_new or carried.keys() & self._watch.moving:
            return True
        is_cheap = self._recording_seconds * _PAUSE_FACTOR < self._round_seconds
        if self._does_record_last():
            return is_cheap
        return any(is_cheap or change.kind is not VariableKind.SCALARS for change in carried.values())

    def _lost(self) -> dict[str, VariableChange]:
        changes = self._note["changes"]
        return verdict.lost(changes, self._watch.initial_digests(), self._watch.digests(changes)) if changes else {}

    def _judge(self, lost: dict[str, VariableChange], replay: Replay | None) -> None:
        objections = verdict.objections(lost, replay)
        # A strategy that keeps an earlier model looks like a mirror, and no source shows where its hooks read that.
        own = lost.get("self") if self._watch.is_strategys else None
        if own and own.kind is VariableKind.MIRROR and replay and not replay.is_same and "self" not in objections:
            objections.append("self")
        self._refuse(objections)
        self._unfilled = {name: change for name, change in lost.items() if change.kind is VariableKind.CACHE}
        self._check_caches()
        names = {
            *objections,
            *(name for name, change in lost.items() if change.kind in (VariableKind.SCALARS, VariableKind.LOG)),
        }
        if names:
            logger.warning("a resume does not bring back what is outside run.state: %s", sample(sorted(names)))

    def _refuse(self, names: list[str]) -> None:
        if names and not self._folder.is_forced:
            raise ResumeRefused(
                f"the run in {self._folder.path} cannot be resumed: its rounds have changed {sample(names)}, and only "
                f"run.state comes back. Keep all that outlives a round in {self._proper_place}, draw from run.rng, and "
                "start anew with another --out; or add --force to go on without it"
            )

    @property
    def _proper_place(self) -> str:
        if self._watch.is_strategys:
            return "run.state(...), or for a strategy in the state that its initial_state() declares"
        return "run.state(...)"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        began = time.monotonic()
        with writing(self._folder.path):
            yield
        self._recording_seconds += time.monotonic() - began


def _key(loop: int) -> str:
    return f"variables/{loop}"


def _noted(journal: Journal, loop: int) -> dict[str, Any] | None:
    note = journal.noted(_key(loop), loop)
    if note is None:
        return None
    changes = {name: VariableChange(VariableKind(kind), *rest) for name, (kind, *rest) in note["changes"].items()}
    return {**_NOTHING, **note, "changes": changes}
