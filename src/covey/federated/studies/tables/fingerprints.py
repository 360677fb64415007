"""Noticing that a site's table is no longer the one that it agreed on.

The schema holds a fingerprint of each site's table, and every task compares its table with that. A fingerprint is
keyed with a secret of the site, so the server cannot try out rows against it.
"""

import hashlib
import hmac
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from covey.core.values import codec
from covey.federated.client import Client
from covey.federated.journal.database import FORCED
from covey.federated.run import Run
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.validation import StopRun

if TYPE_CHECKING:
    from pandas import DataFrame

Fingerprints: TypeAlias = dict[str, list[str] | None]  # by the site's name

_ADVICE = "Put back the table that it had and resume, or start a new run. --resume --force goes on with the new table"


def digest_of(frame: "DataFrame") -> bytes:
    """Hash the rows as read, so the same rows saved in another way are the same table. It never leaves the site."""
    digest = hashlib.sha256()
    for name in sorted(frame):
        column = frame[name]
        digest.update(codec.digest((name, column.to_numpy() if column.dtype == float else repr(column.tolist()))))
    return digest.digest()


def fingerprint(client: Client, digest: bytes) -> list[str] | None:
    """Return an id of the site's secret, and the table's digest keyed with that secret.

    None for a client made by hand.
    """
    if not isinstance(client, CalledClient):
        return None
    secret = client.store.secret(client.index)
    return [hmac.digest(secret, message, "sha256").hex()[:24] for message in (b"table key", b"table " + digest)]


def check(client: Client, digest: bytes, agreed: list[str] | None) -> None:
    """Stop the run unless this is the table that was agreed on."""
    if not agreed:
        return
    found = fingerprint(client, digest)
    if not found or found == agreed:
        return
    if found[0] != agreed[0]:
        raise StopRun(
            "cannot tell whether its table has changed, since it has lost its key for this run; was the node's "
            "folder replaced? If the table is as it was, go on with --resume --force"
        )
    raise StopRun(f"has a table that has changed since the run began. {_ADVICE}")


def in_force(
    run: Run, request: Mapping[str, Any], surveyed: Fingerprints, survey_again: Callable[[], Fingerprints]
) -> Fingerprints:
    """Return the fingerprints to check tables against: the survey's, or those of the last forced resume."""
    folder, commits = run._sender.folder, run._commits
    journal = folder.journal
    forced = journal.recall(FORCED)
    if not forced:
        return surveyed
    request = {name: one for name, one in request.items() if name != "min_cell"}  # which changes no table
    key = f"tables/{forced}/{commits.loop}/{commits.round}/{codec.digest(request).hex()}"
    if not journal.checkpoints():  # so the survey has just been taken, and was not replayed
        journal.record(key, surveyed)
    elif folder.is_forced or journal.recall(key) is None:
        journal.record(key, survey_again())
    return dict(journal.recall(key))
