"""Checking each request's token, version and size before any of its body is read, and each route's roles."""

import logging
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey.coordinator import dashboard
from covey.coordinator.coordinator import Caller, Coordinator
from covey.coordinator.instances import Admission
from covey.coordinator.store.database import StoreUnavailable
from covey.protocol.instance import COPY_STATUS, INSTANCE_HEADER, Instance
from covey.protocol.states import MAX_LEADER_MESSAGE_BYTES, MAX_MESSAGE_BYTES, Role
from covey.protocol.versions import (
    FIRST_NODE_PROTOCOL,
    OWN_VERSION,
    UNNAMED_VERSION,
    VERSION_HEADER,
    PeerVersion,
    describe_mismatch,
)

OPEN_PATHS = {"/healthz", "/openapi.json", "/ca.der", *dashboard.FILES}  # they hold no data and do nothing
_INSTANCE_KEY = INSTANCE_HEADER.lower().encode()
_VERSION_KEY = VERSION_HEADER.lower().encode()
_NODE_ROUTES = ("/v1/agent/", "/v1/uploads/")

logger = logging.getLogger("covey")


class Gate:
    """ASGI middleware that demands a token on all but `OPEN_PATHS`, so that no route can be left open by mistake."""

    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app = app
        self._coordinator = coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["coordinator"] = self._coordinator
        if scope["path"] not in OPEN_PATHS:
            try:
                headers = dict(scope["headers"])
                scope["caller"] = await self._identify(headers.get(b"authorization", b"").decode("latin-1"))
                if scope["caller"].role is Role.AGENT and scope["path"].startswith(_NODE_ROUTES):
                    mismatch = self._version_mismatch(scope["caller"].name, scope["path"], headers.get(_VERSION_KEY))
                    if mismatch and scope["path"] == "/v1/agent/poll" and _VERSION_KEY not in headers:
                        scope["mismatch"] = mismatch  # the route refuses it, once it has stopped its work
                    elif mismatch:
                        # After a 503 a node of any release waits, and keeps its folder and its results as they are.
                        refusal = JSONResponse({"detail": mismatch, "version_mismatch": True}, 503)
                        return await refusal(scope, receive, send)
                instance = headers.get(_INSTANCE_KEY)
                if instance:
                    self._admit(scope["caller"], instance.decode("latin-1"))
                is_upload = scope["path"].startswith("/v1/uploads/")
                limit = MAX_LEADER_MESSAGE_BYTES if scope["caller"].role == Role.LEADER else MAX_MESSAGE_BYTES
                limit = self._coordinator.max_upload if is_upload else limit
                receive = _limited(receive, limit, int(headers.get(b"content-length", 0)))
            except HTTPException as error:
                return await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(
                    scope, receive, send
                )
        return await self._app(scope, receive, send)

    async def _identify(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        try:
            caller = await self._coordinator.identify(token.strip()) if scheme.lower() == "bearer" else None
        except StoreUnavailable:
            raise HTTPException(503, "the coordinator's database is not answering") from None
        if caller is None:
            problem = (
                "this token is unknown or has been revoked" if token else "send a token: Authorization: Bearer ..."
            )
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return caller

    def _version_mismatch(self, node: str, path: str, header: bytes | None) -> str | None:
        """Say why a node's version keeps it out, if it does, and record that for `covey nodes`."""
        presence = self._coordinator.presence
        if header is not None:
            version = PeerVersion.parse(header.decode("latin-1"))
        elif path == "/v1/agent/terms" and not presence.has_stopped(node, self._coordinator.scheduler.schedule.gangs):
            # Only its terms say which release it is. And a node of the first release that has been unable to reach us
            # neither polls, to hear what to stop, nor logs a further error, until its terms have been taken.
            return None
        else:
            version = PeerVersion(FIRST_NODE_PROTOCOL, presence.release_of(node) or UNNAMED_VERSION.release)
        if version is None:
            raise HTTPException(422, f"{VERSION_HEADER} is written as PROTOCOL RELEASE")
        if version.protocol == OWN_VERSION.protocol:
            return None
        mismatch = describe_mismatch(version, OWN_VERSION)
        if presence.refusal(node) != mismatch:
            logger.warning("node %s is refused; %s", node, mismatch)
            presence.refuse(node, mismatch)
        return mismatch

    def _admit(self, caller: Caller, header: str) -> None:
        """Let through only the one process that is this node or device."""
        instance = Instance.parse(header)
        if caller.role not in (Role.AGENT, Role.DEVICE) or not instance:
            raise HTTPException(422, f"{INSTANCE_HEADER} is for nodes and devices, as PLACE.STARTED.GENERATION")
        coordinator, name = self._coordinator, caller.name
        admission = coordinator.instances.admit(name, caller.id, instance, lambda: coordinator.has_job_for(name))
        if admission is Admission.ADMIT:
            return
        who = f"the {'node' if caller.role is Role.AGENT else 'device'} {name!r}"
        if admission is Admission.WAIT:
            raise HTTPException(503, f"{who} was last run from another folder or machine; checking that it has stopped")
        if admission is Admission.RUNNING_ELSEWHERE:
            problem = f"{who} is already running from another copy of this folder; to move it here, stop that one first"
        else:
            problem = f"{who} has gone on in another copy of this folder; to move it here, stop it and copy that folder"
        logger.warning("refused a second copy of %s", who)
        raise HTTPException(COPY_STATUS, problem)


def too_large(limit: int) -> HTTPException:
    """The error for a request of more than `limit` bytes."""
    return HTTPException(413, f"this is larger than the coordinator's limit of {limit >> 20} MB")


def _limited(receive: Receive, limit: int, declared: int) -> Receive:
    if declared > limit:
        raise too_large(limit)
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large(limit)
        return message

    return counting


class RequestContext:
    """What every route is given: the caller, whose role has been checked, and the coordinator."""

    def __init__(self, request: Request) -> None:
        self.caller: Caller = request.scope["caller"]
        self.coordinator: Coordinator = request.scope["coordinator"]
        self.mismatch: str | None = request.scope.get("mismatch")  # only in the poll of a node of the first release


def allow(*roles: Role) -> Callable[[Request], Awaitable[RequestContext]]:
    """A FastAPI dependency that gives a route its `RequestContext`, and refuses callers with any other role."""

    async def check(request: Request) -> RequestContext:
        context = RequestContext(request)
        if context.caller.role not in roles:
            raise HTTPException(
                403, f"this needs the role {' or '.join(roles)}, and the token's is {context.caller.role}"
            )
        return context

    return check


Anyone = Annotated[RequestContext, Depends(allow(*Role))]
Admin = Annotated[RequestContext, Depends(allow(Role.ADMIN))]
Submitter = Annotated[RequestContext, Depends(allow(Role.ADMIN, Role.SUBMITTER))]
Viewer = Annotated[RequestContext, Depends(allow(Role.ADMIN, Role.SUBMITTER, Role.VIEWER))]
Joiner = Annotated[RequestContext, Depends(allow(Role.NODE))]
Agent = Annotated[RequestContext, Depends(allow(Role.AGENT))]
LeaseHolder = Annotated[RequestContext, Depends(allow(Role.LEADER))]
Uploader = Annotated[RequestContext, Depends(allow(Role.ADMIN, Role.SUBMITTER, Role.AGENT, Role.DEVICE))]
