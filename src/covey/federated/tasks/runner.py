"""Running one task as one client, wherever that happens."""

import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from covey.core.console.terminal import clipped
from covey.core.console.tracebacks import users_traceback
from covey.core.errors import Damaged, UsageError, sample
from covey.core.secrets.masking import masked
from covey.core.storage.files import DiskError
from covey.core.values.nested import Value
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import ExchangeTerms
from covey.federated.task import Task
from covey.federated.tasks import seeding
from covey.federated.tasks.carryover.guard import CarryoverGuard
from covey.federated.transforms.called_client import CalledClient, ClientStorage, CohortMember, StateLost
from covey.federated.transforms.chain import TransformChain, names_apps_transform
from covey.federated.transforms.round_trip import undo_cast
from covey.federated.transforms.validation import MAX_REASON, Refused, StopRun, ValidResult, vet


def describe_failure(error: BaseException) -> tuple[str, str]:
    """A task's exception as a one-line reason, and the traceback."""
    message = masked(str(traceback.TracebackException.from_exception(error)))
    message = clipped(message.strip().partition("\n")[0], MAX_REASON)
    reason = f"raised {type(error).__name__}" + (f": {message}" if message else "")
    if type(error).__name__ == "BdbQuit":
        reason = "reached a breakpoint in a worker, which has no terminal; use --workers 0"
    return reason, users_traceback(error)


@dataclass(frozen=True)
class TaskRunner:
    """Runs an app's tasks in this process, one client at a time, and checks their results."""

    tasks: Mapping[str, Task[...]]
    count: int
    store: ClientStorage
    outs: Path
    passes: tuple[type[BaseException], ...] = ()  # exceptions that end the run, not just the task
    describe: Callable[[BaseException], tuple[str, str]] = describe_failure
    discreet: bool = False  # say nothing of what is in client.state
    is_trusted: bool = True  # the server takes results from here as they are
    is_noise_secret: bool = False  # a node's worker has filled the global generators for this call
    guard: CarryoverGuard = field(default_factory=CarryoverGuard)  # it has to last as long as the process does

    def perform(
        self,
        terms: ExchangeTerms,
        arguments: Value,
        member: CohortMember,
        sent: Callable[[], Value],
        likely: Layout | None = None,
    ) -> tuple[Reply, ValidResult | None]:
        """Run the task as this client. Return the reply, and the checked result unless it has failed.

        The task may change `arguments`. `sent` gives them anew, as they were.
        """
        if terms.task not in self.tasks:
            raise UsageError(
                f"the app has no task {terms.task!r}, only: {sample(list(self.tasks))}. "
                "Define tasks with @app.task on this app, outside the server function"
            )
        task, client = self.tasks[terms.task], CalledClient(member, self.count, terms.position, self.store, self.outs)
        args, kwargs, *wrapped = arguments
        if self.is_noise_secret:
            client.is_noise_secret = True
        elif task._is_seeded and (seeding.is_needed() or (wrapped and names_apps_transform(arguments))):
            seeding.seed_globals(client.seed)
        guarded = self.guard.around(task, self.tasks)
        started = time.monotonic()
        try:
            if wrapped:
                chain, watch = TransformChain.of(arguments), partial(self.guard.call_hook, member.client, arguments)
                result = chain.perform(guarded, task, client, terms, arguments, self.is_trusted, watch)
            else:
                result = guarded(client, *args, **kwargs)
            if terms.deadline is not None and time.monotonic() - started > terms.deadline:
                raise Refused(late(terms.deadline))
            if terms.position.round and not wrapped:
                result = undo_cast(result, sent, task)
            vetted = vet(result, terms, likely)
            state = client.plain_state(self.discreet)
        except Refused as refusal:
            return Reply(member.client, str(refusal), is_fatal=isinstance(refusal, StopRun)), None
        except BaseException as error:
            if isinstance(error, (*self.passes, StateLost, DiskError, Damaged)):
                raise
            return Reply(member.client, *self.describe(error)), None

        version = None if state is None else self.store.save(*state)
        return vetted.reply(member.client, terms, version), vetted


def late(deadline: float) -> str:
    """The reason for the failure of a client that was too slow."""
    return f"passed the deadline of {deadline:g} s"
