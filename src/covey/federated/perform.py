"""Running one task as one client, wherever that happens."""

import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from covey.core.errors import Damaged, UsageError, sample
from covey.core.files import DiskError
from covey.core.tracebacks import users_traceback
from covey.core.values import Value
from covey.federated import seeding
from covey.federated.called import CalledClient, Member, StateLost, Store
from covey.federated.carryover.guard import CarryoverGuard
from covey.federated.fleet import Reply, Terms
from covey.federated.layout import Layout
from covey.federated.round_trip import undo_cast
from covey.federated.task import Task
from covey.federated.vetting import Refused, StopRun, Vetted, vet
from covey.federated.wrapping import Wrapping

MAX_REASON = 500


def describe_failure(error: BaseException) -> tuple[str, str]:
    """The reason, and the traceback."""
    message = str(traceback.TracebackException.from_exception(error)).strip().partition("\n")[0][:MAX_REASON]
    reason = f"raised {type(error).__name__}" + (f": {message}" if message else "")
    if type(error).__name__ == "BdbQuit":
        reason = "reached a breakpoint in a worker, which has no terminal; use --workers 0"
    return reason, users_traceback(error)


@dataclass(frozen=True)
class Stage:
    """What stays the same from one task to the next."""

    tasks: Mapping[str, Task[...]]
    count: int
    store: Store
    outs: Path
    passes: tuple[type[BaseException], ...] = ()  # exceptions that end the run, not just the task
    describe: Callable[[BaseException], tuple[str, str]] = describe_failure
    discreet: bool = False  # say nothing of what is in client.state
    believed: bool = True  # the server takes results from here as they are
    guard: CarryoverGuard = field(default_factory=CarryoverGuard)  # it has to last as long as the process does

    def perform(
        self, terms: Terms, arguments: Value, member: Member, sent: Callable[[], Value], likely: Layout | None = None
    ) -> tuple[Reply, Vetted | None]:
        """The task gets `arguments` for its own. `sent` gives them anew, as they were."""
        if terms.task not in self.tasks:
            raise UsageError(
                f"the app has no task {terms.task!r}, only: {sample(list(self.tasks))}. "
                "Define tasks with @app.task on this app, outside the server function"
            )
        task, client = self.tasks[terms.task], CalledClient(member, self.count, terms.moment, self.store, self.outs)
        args, kwargs, *wrapped = arguments
        if task._is_seeded and seeding.is_needed():
            seeding.seed_globals(client.seed)
        guarded = self.guard.around(task, self.tasks)
        started = time.monotonic()
        try:
            if wrapped:
                result = Wrapping.of(arguments).perform(guarded, task, client, terms, arguments, self.believed)
            else:
                result = guarded(client, *args, **kwargs)
            if terms.deadline is not None and time.monotonic() - started > terms.deadline:
                raise Refused(late(terms.deadline))
            if terms.moment.round and not wrapped:
                result = undo_cast(result, sent, task)
            vetted = vet(result, terms, likely)
            state = client.plain_state(self.discreet)
        except Refused as refusal:
            return Reply(member.client, str(refusal), is_fatal=isinstance(refusal, StopRun)), None
        except BaseException as error:
            if isinstance(error, (*self.passes, StateLost, DiskError, Damaged)):
                raise
            return Reply(member.client, *self.describe(error)), None

        version = None if state is None else self.store.save(state)
        return vetted.reply(member.client, terms, version), vetted


def late(deadline: float) -> str:
    return f"passed the deadline of {deadline:g} s"
