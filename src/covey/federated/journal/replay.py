"""Keeping the outcome of an exchange, so that a resumed run need not ask the clients again."""

from covey.core.errors import UsageError
from covey.core.values.nested import UnsupportedValue, Value, plain
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.gathered import Gathered
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.spool import Spool, put

_OUTCOME = "outcome"


def save(gathered: Gathered, spool: Spool) -> Spool:
    """Write an exchange's outcome to a spool, and return that.

    It is `spool`, unless collected results have their own.
    """
    collected = gathered.value if isinstance(gathered.value, Results) else None
    try:
        value = None if collected is not None else plain(gathered.value)
    except UnsupportedValue as error:
        raise UsageError(f"outside a round an aggregate's value is journaled, and it cannot be {error}") from None
    replies = collected.replies.values() if collected is not None else ()
    outcome = {
        "collected": collected is not None,
        "value": value,
        "accepted": [(reply.client, reply.weight, reply.metrics, reply.update) for reply in replies],
        "failures": gathered.failures,
        "rest": (gathered.metrics, gathered.metrics_by_client, gathered.clients),
        "staleness": gathered.staleness,
    }
    spool = collected.spool if collected is not None else spool
    put(spool.path, _OUTCOME, outcome)
    return spool


def load(spool: Spool) -> Gathered:
    """Read the outcome that `save` has written. Raise `Damaged` if it makes no sense."""
    outcome = spool.load(_OUTCOME)
    try:
        return _gathered(outcome, spool)
    except (KeyError, TypeError, ValueError):
        raise spool.damaged() from None


def _gathered(outcome: Value, spool: Spool) -> Gathered:
    accepted = {
        index: Reply(index, weight=weight, metrics=metrics, update=update)
        for index, weight, metrics, update in outcome["accepted"]
    }
    value = Results(accepted, spool) if outcome["collected"] else outcome["value"]
    metrics, by_client, clients = outcome["rest"]
    return Gathered(value, metrics, by_client, clients, outcome["failures"], outcome.get("staleness", {}))
