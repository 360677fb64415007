"""Finding the classes that are rare at each site and common over all, without naming one that is rare in all.

A site's survey names the classes that it has enough rows of. Sites that have others take up to four more steps:

1. One of them makes a key, and sends it to the others, encrypted so that the server cannot read it.
2. Each sends a tag for each of those classes: its name, hashed under that key. So the server cannot try out names.
3. They add up their rows for each tag that several have, in a secure sum.
4. They name the tags that have enough rows in all.
"""

import hmac
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.sums import Sum
from covey.federated.client import Client, Result
from covey.federated.run import Run
from covey.federated.studies.tables.agreement import Surveys
from covey.federated.studies.tables.shares import ClientRows
from covey.federated.studies.tables.survey import TableRequest
from covey.federated.task import Call
from covey.federated.transforms.called_client import CalledClient

if TYPE_CHECKING:
    from covey.federated.secure.keys import KeyAgreement

_PURPOSE = b"rare classes"


class RareClassTasks:
    """The tasks that a site runs for the steps above.

    Their argument `terms` has the table request as `order`, the classes that are `named`, and what it takes to read the
    key.
    """

    def __init__(self, share_of: Callable[[Client, TableRequest], ClientRows]) -> None:
        self._share_of = share_of

    def all(self) -> list[Callable[..., Result]]:
        """Return the tasks, for the app to register."""
        return [self._send_class_key, self._tag_classes, self._count_tags, self._name_tags]

    def _send_class_key(self, client: Client, public_keys: Mapping[int, bytes]) -> Result:
        from covey.federated.secure.keys import encrypt  # which needs `cryptography`

        key, channel = _secret(client, b"tags"), _channel(client)
        return Result({site: encrypt(channel.note_keys(site, own).outgoing, key) for site, own in public_keys.items()})

    def _tag_classes(self, client: Client, terms: Mapping[str, Any]) -> Result:
        return Result(sorted(self._tagged(client, terms)))

    def _count_tags(self, client: Client, terms: Mapping[str, Any], tags: list[str]) -> Result:
        rows = {tag: count for tag, (_, count) in self._tagged(client, terms).items()}
        return Result(np.array([rows.get(tag, 0) for tag in tags], np.int64))

    def _name_tags(self, client: Client, terms: Mapping[str, Any], tags: list[str]) -> Result:
        return Result({tag: name for tag, (name, _) in self._tagged(client, terms).items() if tag in tags})

    def _tagged(self, client: Client, terms: Mapping[str, Any]) -> dict[str, tuple[str, int]]:
        """The name and the rows of each of the site's classes that nobody has named, by its tag."""
        from covey.federated.secure.keys import decrypt  # which needs `cryptography`

        request = TableRequest.of(terms["order"])
        sender, senders_key = terms["sender"]
        key = decrypt(_channel(client).note_keys(sender, senders_key).incoming, terms["keys"][client.index])
        rare = self._share_of(client, request).rare_classes(request.min_cell)
        unnamed = [name for name in rare if name not in terms["named"]]
        return {hmac.digest(key, name.encode(), "sha256").hex(): (name, rare[name]) for name in unnamed}


def public_key(client: Client) -> str:
    """Return the public key that a site with rare classes adds to its survey, so that it can be sent the shared key."""
    from covey.federated.secure import keys  # which needs `cryptography`

    return keys.public_key(_secret(client, b"channel")).hex()


def with_common_classes(run: Run, surveys: Surveys, request: TableRequest, deadline: float | None) -> Surveys:
    """Run the steps, and return the surveys completed with the classes that have enough rows over all sites."""
    indices = {name: run.clients.index(name) for name, own in surveys.items() if own.get("public_key")}
    if not indices:
        return surveys
    public_keys = {index: bytes.fromhex(surveys[name]["public_key"]) for name, index in indices.items()}

    def ask(task: str, sites: list[int], *args: Any, **options: Any) -> Any:
        options = {"aggregate": Collect(), "deadline": deadline, **options}
        return run.gather(Call(task, args, {}), clients=sites, min_clients=len(sites), **options).value

    sender = min(public_keys)
    terms = {
        "order": asdict(request),
        "named": sorted({name for own in surveys.values() for name in own.get("classes", ())}),
        "sender": (sender, public_keys[sender]),
        "keys": ask("_send_class_key", [sender], public_keys)[sender].value,
    }
    tags = {site: answer.value for site, answer in ask("_tag_classes", list(public_keys), terms).items()}

    def holders(wanted: list[str]) -> list[int]:
        return [site for site, own in tags.items() if not set(own).isdisjoint(wanted)]

    # A tag that one site alone has is rare, and its sum would be that site's own count.
    shared = sorted(tag for tag, sites in Counter(tag for own in tags.values() for tag in own).items() if sites > 1)
    names: dict[str, str] = {}
    if shared:
        like = np.zeros(len(shared), np.int64)
        totals = ask("_count_tags", holders(shared), terms, shared, aggregate=Sum(), like=like, secure=True)
        common = [tag for tag, rows in zip(shared, totals, strict=True) if rows >= request.min_cell]
        if common:
            for answer in ask("_name_tags", holders(common), terms, common).values():
                names |= answer.value

    completed = dict(surveys)
    for site, index in indices.items():
        found = [names[tag] for tag in tags[index] if tag in names]
        own = {"classes": [*surveys[site]["classes"], *found], "has_rare_classes": len(found) < len(tags[index])}
        completed[site] = {**surveys[site], **own}
    return completed


def _secret(client: Client, use: bytes) -> bytes:
    assert isinstance(client, CalledClient)
    return hmac.digest(client.store.secret(client.index), _PURPOSE + b" " + use, "sha256")


def _channel(client: Client) -> "KeyAgreement":
    from covey.federated.secure.keys import KeyAgreement  # which needs `cryptography`

    return KeyAgreement(client.index, _secret(client, b"channel"), _PURPOSE)
