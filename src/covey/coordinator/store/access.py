"""Tokens, of which only hashes are kept, and the nodes that hold some of them."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from covey.coordinator.store import events
from covey.coordinator.store.database import Conflict
from covey.coordinator.store.tables import devices, instances, nodes, now, tokens
from covey.protocol.messages import Node, Terms, Token
from covey.protocol.pilots import Pledge
from covey.protocol.states import Role, new_id


def add_token(db: Connection, hash: str, role: Role, name: str | None, by: str | None) -> Token:
    token = Token(id=new_id(), name=name or role, role=role, created=now(), revoked=None)
    db.execute(tokens.insert().values(hash=hash, **token.model_dump()))
    events.record(db, "token_created", f"{token.name} ({token.id}), with the role {role}", actor=by)
    return token


def find_token(db: Connection, hash: str) -> Token | None:
    row = db.execute(tokens.select().where(tokens.c.hash == hash)).mappings().first()
    return Token(**row) if row else None


def all_tokens(db: Connection) -> list[Token]:
    return [Token(**row) for row in db.execute(tokens.select().order_by(tokens.c.created)).mappings()]


def revoke_token(db: Connection, id: str, by: str) -> Token | None:
    revoked = db.execute(tokens.update().where(tokens.c.id == id, tokens.c.revoked.is_(None)).values(revoked=now()))
    row = db.execute(tokens.select().where(tokens.c.id == id)).mappings().first()
    token = Token(**row) if row else None
    if token and revoked.rowcount:
        events.record(db, "token_revoked", f"{token.name} ({id})", actor=by)
    return token


def enrol(db: Connection, name: str, hash: str, by: str) -> None:
    if token := claim_name(db, name, hash, Role.AGENT, by):
        db.execute(nodes.delete().where(nodes.c.name == name))
        db.execute(nodes.insert().values(name=name, token=token.id, terms=Terms().model_dump(), joined=now()))
        events.record(db, "node_joined", name, actor=by)


def claim_name(db: Connection, name: str, hash: str, role: Role, by: str) -> Token | None:
    """The new credential, or None for a repeat. A name is free again once its node or device has been revoked."""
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


def set_terms(db: Connection, name: str, terms: Terms) -> None:
    """A pledge is ours to make, so it stays as it is."""
    stored = db.execute(sa.select(nodes.c.terms).where(nodes.c.name == name)).scalar() or {}
    pledge = {"pledge": stored["pledge"]} if "pledge" in stored else {}
    db.execute(nodes.update().where(nodes.c.name == name).values(terms=terms.model_dump() | pledge))


def add_pilots(db: Connection, hashes: Mapping[str, str], pledge: Pledge) -> None:
    """They come and go by the thousand, so only their job's events tell of them."""
    terms = Terms(accept=[]).model_dump() | {"pledge": pledge.model_dump(mode="json")}
    for name, hash in hashes.items():
        id = new_id()
        db.execute(tokens.insert().values(id=id, hash=hash, role=Role.AGENT, name=name, created=now()))
        db.execute(nodes.insert().values(name=name, token=id, terms=terms, joined=now()))


def remove_pilots(db: Connection, pilots: Sequence[Node]) -> None:
    db.execute(nodes.delete().where(nodes.c.name.in_([pilot.name for pilot in pilots])))
    db.execute(tokens.delete().where(tokens.c.id.in_([pilot.token for pilot in pilots])))


def held_instances(db: Connection) -> list[tuple[str, str, str]]:
    """Each name, with its token and the process that holds it. Rows that are of no more use are deleted."""
    live = sa.select(tokens.c.id).where(tokens.c.revoked.is_(None))
    db.execute(instances.delete().where(instances.c.instance.is_(None) | instances.c.token.not_in(live)))
    return [(row.name, row.token, row.instance) for row in db.execute(instances.select())]


def has_tokens(db: Connection) -> bool:
    return db.execute(tokens.select().limit(1)).first() is not None


def all_nodes(db: Connection, names: Collection[str] | None = None) -> list[Node]:
    """Those not revoked. Whether they are online is not the store's to know."""
    query = sa.select(nodes).join(tokens).where(tokens.c.revoked.is_(None))
    rows = db.execute(query if names is None else query.where(nodes.c.name.in_(names)))
    found = [Node(**r.terms, name=r.name, token=r.token, joined=r.joined, online=False, trouble=None) for r in rows]
    return sorted(found, key=lambda node: node.name)
