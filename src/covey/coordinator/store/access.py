"""Tokens, of which only hashes are kept, and the nodes that hold some of them."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from covey.coordinator.store import events
from covey.coordinator.store.database import Conflict
from covey.coordinator.store.tables import devices, instances, nodes, now, tokens
from covey.protocol.messages import Node, NodeTerms, Token
from covey.protocol.pilots import PilotBinding
from covey.protocol.states import Role, new_id


def add_token(db: Connection, hash: str, role: Role, name: str | None, by: str | None) -> Token:
    """Store a token by its hash. `by` is who has made it."""
    token = Token(id=new_id(), name=name or role, role=role, created=now(), revoked=None)
    db.execute(tokens.insert().values(hash=hash, **token.model_dump()))
    events.record(db, "token_created", f"{token.name} ({token.id}), with the role {role}", actor=by)
    return token


def find_token(db: Connection, hash: str) -> Token | None:
    """The token with this hash, even if it is revoked."""
    row = db.execute(tokens.select().where(tokens.c.hash == hash)).mappings().first()
    return Token(**row) if row else None


def all_tokens(db: Connection) -> list[Token]:
    """All tokens, oldest first."""
    return [Token(**row) for row in db.execute(tokens.select().order_by(tokens.c.created)).mappings()]


def revoke_token(db: Connection, id: str, by: str) -> Token | None:
    """Revoke a token and return it, or None if there is none with this id."""
    revoked = db.execute(tokens.update().where(tokens.c.id == id, tokens.c.revoked.is_(None)).values(revoked=now()))
    row = db.execute(tokens.select().where(tokens.c.id == id)).mappings().first()
    token = Token(**row) if row else None
    if token and revoked.rowcount:
        events.record(db, "token_revoked", f"{token.name} ({id})", actor=by)
    return token


def enrol(db: Connection, name: str, hash: str, by: str) -> None:
    """Add a node with the credential of this hash. A repeat changes nothing."""
    token = claim_name(db, name, hash, Role.AGENT, by)
    if token:
        db.execute(nodes.delete().where(nodes.c.name == name))
        db.execute(nodes.insert().values(name=name, token=token.id, terms=NodeTerms().model_dump(), joined=now()))
        events.record(db, "node_joined", name, actor=by)


def claim_name(db: Connection, name: str, hash: str, role: Role, by: str) -> Token | None:
    """Store the credential of a new node or device, and return it, or None for a repeat.

    Raises `Conflict` if the name is taken. It is free again once its node or device has been revoked.
    """
    for table, noun in ((nodes, "node"), (devices, "device")):
        holder = db.execute(sa.select(tokens).join(table).where(table.c.name == name)).first()
        if holder and not holder.revoked:
            if (holder.hash, holder.role) == (hash, role):
                return None
            raise Conflict(
                f"a {noun} named {name!r} has joined already. Choose another --name, "
                f"or have the old one revoked: covey token revoke {holder.id}"
            )
    if find_token(db, hash):
        raise Conflict("this credential has been used before; delete node.json to join anew")
    return add_token(db, hash, role, name, by)


def set_terms(db: Connection, name: str, terms: NodeTerms) -> None:
    """Store what a node's owner lets it run. A pilot's binding to its job is ours to make, so that stays."""
    stored = db.execute(sa.select(nodes.c.terms).where(nodes.c.name == name)).scalar() or {}
    binding = {"pledge": stored["pledge"]} if "pledge" in stored else {}
    db.execute(nodes.update().where(nodes.c.name == name).values(terms=terms.model_dump() | binding))


def add_pilots(db: Connection, hashes: Mapping[str, str], binding: PilotBinding) -> None:
    """Enrol pilots, by name. They come and go by the thousand, so only their job's events tell of them."""
    terms = NodeTerms(accept=[]).model_dump() | {"pledge": binding.model_dump(mode="json")}
    for name, hash in hashes.items():
        id = new_id()
        db.execute(tokens.insert().values(id=id, hash=hash, role=Role.AGENT, name=name, created=now()))
        db.execute(nodes.insert().values(name=name, token=id, terms=terms, joined=now()))


def remove_pilots(db: Connection, pilots: Sequence[Node]) -> None:
    """Delete pilots and their tokens."""
    db.execute(nodes.delete().where(nodes.c.name.in_([pilot.name for pilot in pilots])))
    db.execute(tokens.delete().where(tokens.c.id.in_([pilot.token for pilot in pilots])))


def held_instances(db: Connection) -> list[tuple[str, str, str]]:
    """Each name, with its token and the process that holds it. Rows that are of no more use are deleted."""
    live = sa.select(tokens.c.id).where(tokens.c.revoked.is_(None))
    db.execute(instances.delete().where(instances.c.instance.is_(None) | instances.c.token.not_in(live)))
    return [(row.name, row.token, row.instance) for row in db.execute(instances.select())]


def has_tokens(db: Connection) -> bool:
    """Whether any token is stored."""
    return db.execute(tokens.select().limit(1)).first() is not None


def all_nodes(db: Connection, names: Collection[str] | None = None) -> list[Node]:
    """The nodes that are not revoked, in name order. All come as offline, since only `Presence` knows that."""
    query = sa.select(nodes).join(tokens).where(tokens.c.revoked.is_(None))
    rows = db.execute(query if names is None else query.where(nodes.c.name.in_(names)))
    found = [Node(**r.terms, name=r.name, token=r.token, joined=r.joined, online=False, trouble=None) for r in rows]
    return sorted(found, key=lambda node: node.name)
