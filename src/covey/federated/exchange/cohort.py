"""Who takes part in an exchange, and how many of them must answer."""

import math
import numbers
from collections.abc import Iterable, Sequence

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.text.checks import whole_number
from covey.federated.fleet import Cohort
from covey.federated.position import RunPosition


def choose(
    names: Sequence[str],
    position: RunPosition,
    clients: int | Iterable[str | int] | None,
    fraction: float | None,
    min_clients: int | None,
) -> Cohort:
    """Return the named clients, or draw a cohort from the seed. It costs time and memory for the cohort only."""
    if clients is not None and fraction is not None:
        raise UsageError("give clients= or fraction=, not both")
    if isinstance(clients, Iterable):
        members = named(names, clients)
        default = len(members)
    else:
        count = size(len(names), clients, fraction)
        if count == len(names):
            members = list(range(count))
        else:
            drawn = np.random.default_rng(position.cohort_entropy()).choice(len(names), count, False, shuffle=False)
            members = sorted(drawn.tolist())
        default = math.ceil(count / 2)
    return with_minimum(members, min_clients, default)


def with_minimum(members: list[int], min_clients: int | None, default: int) -> Cohort:
    """Make a cohort whose minimum is the app's `min_clients`, or else `default`."""
    minimum = default if min_clients is None else whole_number("min_clients", min_clients, least=1)
    if minimum > len(members):
        raise UsageError(f"min_clients={minimum} can never be met by a cohort of {len(members)}")
    return Cohort(members, minimum)


def named(names: Sequence[str], clients: Iterable[str | int]) -> list[int]:
    """Return the sorted indices of clients that are given by name or by index."""
    if isinstance(clients, str):
        raise UsageError(f"clients= takes a count or a list of names, such as [{clients!r}]")
    members = sorted({_index_of(client, names) for client in clients})
    if not members:
        raise UsageError("clients= is an empty list")
    return members


def size(count: int, clients: int | None, fraction: float | None) -> int:
    """How many of `count` clients `clients=` or `fraction=` asks for. All, if neither is given."""
    if fraction is not None:
        if not isinstance(fraction, numbers.Real) or not 0 < fraction <= 1:
            raise UsageError(f"fraction is a share above 0 and at most 1, not {fraction!r}")
        return max(round(fraction * count), 1)
    asked = count if clients is None else whole_number("clients", clients, least=1)
    if asked > count:
        raise UsageError(f"a cohort of {asked} was asked for, but the run has only {count} clients")
    return asked


def _index_of(client: str | int, names: Sequence[str]) -> int:
    if isinstance(client, str):
        if client in names:
            return names.index(client)
    else:
        index = whole_number("a client's index", client, least=0)
        if index < len(names):
            return index
    known = sample(list(names[:9])) if len(names) <= 9 else f"{names[0]} ... {names[-1]}"
    raise UsageError(f"there is no client {client!r}; this run has: {known}")
