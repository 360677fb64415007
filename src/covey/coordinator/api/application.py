"""The FastAPI application: which routes it has, and how exceptions become answers."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

import covey
from covey.coordinator import dashboard
from covey.coordinator.api.gate import OPEN_PATHS, Gate
from covey.coordinator.api.routes import (
    access,
    blobs,
    check_in,
    devices,
    health,
    jobs,
    node,
    outputs,
    replicas,
    runtimes,
    server_process,
)
from covey.coordinator.coordinator import Coordinator
from covey.coordinator.devices.attestation import Unattested
from covey.coordinator.store.database import Conflict, StoreUnavailable
from covey.core.errors import Damaged


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The gate stands outside the routes, so it has to be described here."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in schema["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in OPEN_PATHS else [{"token": []}]
        return schema


def build(coordinator: Coordinator, offers_own_ca: bool) -> FastAPI:
    """Make the application. With `offers_own_ca`, it also serves the CA's certificate at `/ca.der`."""
    # The pages at /docs and /redoc would load scripts from a CDN.
    api = _Api(title="Covey", version=covey.__version__, docs_url=None, redoc_url=None)
    # The busiest first: they are tried in order.
    for module in (
        check_in,
        node,
        server_process,
        blobs,
        jobs,
        replicas,
        outputs,
        access,
        devices,
        runtimes,
        health,
        dashboard,
    ):
        api.include_router(module.router)
    api.include_router(jobs.lookup)
    api.add_middleware(Gate, coordinator=coordinator)
    for kind in (RequestValidationError, Unattested, Conflict, Damaged, StoreUnavailable, OSError, ClientDisconnect):
        api.add_exception_handler(kind, _explain)
    if offers_own_ca:

        @api.get("/ca.der", response_class=Response, tags=["access"])
        async def ca() -> Response:
            """The CA's certificate. Trust it only if its SHA-256 is the one in your token."""
            return Response(coordinator.authority.der, media_type="application/pkix-cert")

    return api


def _place(location: Sequence[Any]) -> Sequence[Any]:
    """The location of a validation error, without the kind of spec, which pydantic puts in as if it were a field."""
    return [*location[:1], *location[2:]] if location and location[0] == "spec" else location


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            problems = [f"{'.'.join(map(str, _place(item['loc'][1:])))}: {item['msg']}" for item in error.errors()[:5]]
            status, detail = 422, "; ".join(problems)
        case Unattested():
            answer = {"detail": "answer this challenge first", "challenge": error.challenge.model_dump()}
            return JSONResponse(answer, 401, {"WWW-Authenticate": "Covey-Attestation"})
        case Conflict():
            status, detail = 409, str(error)
        case Damaged():
            return JSONResponse({"detail": str(error).encode(errors="replace").decode(), "damaged": True}, 409)
        case StoreUnavailable():
            status, detail = 503, str(error)
        case OSError():
            status, detail = 507, f"the coordinator cannot use its disk: {error.strerror}"
        case _:
            status, detail = 400, "the connection was cut"
    if status >= 500:
        request.scope["coordinator"].scheduler.note_trouble(detail)
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
