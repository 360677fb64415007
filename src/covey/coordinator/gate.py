"""Who may come in, and how much they may bring. Both are settled before any of a body is read."""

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

OPEN_PATHS = {"/healthz", "/openapi.json", "/ca.der", *dashboard.FILES}  # they hold no data and do nothing
_INSTANCE_KEY = INSTANCE_HEADER.lower().encode()

logger = logging.getLogger("covey")


class Gate:
    """Every other path needs a token, so a route cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app = app
        self._coordinator = coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["coordinator"] = self._coordinator
        if scope["path"] not in OPEN_PATHS:
            try:
                headers = dict(scope["headers"])
                scope["caller"] = await self._identify(headers.get(b"authorization", b"").decode("latin-1"))
                if instance := headers.get(_INSTANCE_KEY):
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

    def _admit(self, caller: Caller, header: str) -> None:
        """Let through only the one process that is this node or device."""
        if caller.role not in (Role.AGENT, Role.DEVICE) or not (instance := Instance.parse(header)):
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


class Visit:
    """What every route is given: the caller, whose role has been checked, and the coordinator."""

    def __init__(self, request: Request) -> None:
        self.caller: Caller = request.scope["caller"]
        self.coordinator: Coordinator = request.scope["coordinator"]


def allow(*roles: Role) -> Callable[[Request], Awaitable[Visit]]:
    async def check(request: Request) -> Visit:
        visit = Visit(request)
        if visit.caller.role not in roles:
            raise HTTPException(
                403, f"this needs the role {' or '.join(roles)}, and the token's is {visit.caller.role}"
            )
        return visit

    return check


Anyone = Annotated[Visit, Depends(allow(*Role))]
Admin = Annotated[Visit, Depends(allow(Role.ADMIN))]
Submitter = Annotated[Visit, Depends(allow(Role.ADMIN, Role.SUBMITTER))]
Viewer = Annotated[Visit, Depends(allow(Role.ADMIN, Role.SUBMITTER, Role.VIEWER))]
Joiner = Annotated[Visit, Depends(allow(Role.NODE))]
Agent = Annotated[Visit, Depends(allow(Role.AGENT))]
Leader = Annotated[Visit, Depends(allow(Role.LEADER))]
Uploader = Annotated[Visit, Depends(allow(Role.ADMIN, Role.SUBMITTER, Role.AGENT, Role.DEVICE))]
