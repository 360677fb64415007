"""A `covey server` that imports this gets SIGKILL just before or after the step that DIE_AT names."""

import inspect
import os
import pkgutil
import signal

from covey.coordinator.store import jobs
from covey.coordinator.store.database import Database
from covey.protocol.states import UNFINISHED

WHEN, STEP = os.environ["DIE_AT"].split()


def die(when):
    if when == WHEN:
        os.kill(os.getpid(), signal.SIGKILL)


def mortal(function, is_the_step=lambda *args: True):
    def wrapped(*args, **kwargs):
        if not is_the_step(*args):
            return function(*args, **kwargs)
        die("before")
        result = function(*args, **kwargs)
        die("after")
        return result

    async def awaited(*args):
        die("before")
        await function(*args)
        die("after")

    return awaited if inspect.iscoroutinefunction(function) else wrapped


step = pkgutil.resolve_name(f"covey.{STEP}")
if step is jobs.end:  # which is a part of another transaction
    Database.run_now = mortal(
        Database.run_now, lambda _, query, *args: query is jobs.apply and args[0][-1].state not in UNFINISHED
    )
elif ".store." in STEP:  # around the whole transaction, so that "after" is after its commit
    Database.run_now = mortal(Database.run_now, lambda _, query, *args: query is step)
else:
    setattr(pkgutil.resolve_name(f"covey.{STEP.rpartition('.')[0]}"), step.__name__, mortal(step))
