"""Tokens, joining, the list of nodes, and the record of who did what."""

from fastapi import APIRouter, HTTPException

import covey
from covey.coordinator.api.gate import Admin, Anyone, Joiner, Viewer
from covey.coordinator.api.routes.jobs import Limit
from covey.coordinator.store import access, events
from covey.coordinator.store.tables import now
from covey.protocol import tokens
from covey.protocol.fields import Id, Offset
from covey.protocol.messages import Enrolment, Event, Me, NewToken, Node, Token, TokenRequest
from covey.protocol.versions import NODE_PROTOCOL

router = APIRouter(prefix="/v1", tags=["access"])


@router.get("/me")
async def me(context: Anyone) -> Me:
    """Say whose token this is, with the coordinator's version and time."""
    caller = context.caller
    return Me(role=caller.role, name=caller.name, version=covey.__version__, protocol=NODE_PROTOCOL, time=now())


@router.post("/tokens", status_code=201)
async def create_token(context: Admin, request: TokenRequest) -> NewToken:
    """Make a token. The answer is the only place where the token itself ever appears."""
    secret = tokens.new(context.coordinator.authority.fingerprint)
    hash, by = tokens.hashed(secret), context.caller.actor
    token = await context.coordinator.db.run(access.add_token, hash, request.role, request.name, by)
    return NewToken(**token.model_dump(), token=secret)


@router.get("/tokens")
async def list_tokens(context: Admin) -> list[Token]:
    """List all tokens, revoked ones too, without their secrets."""
    return await context.coordinator.db.run(access.all_tokens)


@router.delete("/tokens/{id}")
async def revoke_token(context: Admin, id: Id) -> Token:
    """Revoke a token.

    Revoking a join token leaves the nodes that have joined. Each has a token of its own to revoke.
    """
    token = await context.coordinator.db.run(access.revoke_token, id, context.caller.actor)
    if token is None:
        raise HTTPException(404, f"there is no token with the id {id}; `covey token list` has them")
    context.coordinator.dispatch.registry.remove(token.name, token.id)
    await context.coordinator.reload_access([token.name])
    return token


@router.post("/nodes", status_code=204)
async def join(context: Joiner, enrolment: Enrolment) -> None:
    """Enrol a node, with the hash of the credential that it has made."""
    await context.coordinator.db.run(access.enrol, enrolment.name, enrolment.credential_hash, context.caller.actor)
    await context.coordinator.reload_access([enrolment.name])


@router.get("/nodes")
async def list_nodes(context: Viewer) -> list[Node]:
    """List the nodes, in name order."""
    return context.coordinator.presence.nodes()


@router.get("/events")
async def all_events(context: Admin, after: Offset = 0, limit: Limit = 1000) -> list[Event]:
    """List the events of all jobs, tokens and nodes, oldest first."""
    return await context.coordinator.db.run(events.listed, None, after, limit)
