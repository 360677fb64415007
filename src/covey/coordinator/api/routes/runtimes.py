"""The team's runtimes: their builds, the results of their checks, and their promotions."""

import asyncio
from datetime import UTC, datetime

from fastapi import APIRouter, HTTPException

from covey.coordinator.api.gate import RequestContext, Submitter, Viewer
from covey.coordinator.store import events
from covey.core.errors import CoveyError
from covey.protocol.runtimes import BuildStatus, Entry, Promotion, Rollback, Runtime, RuntimeName
from covey.protocol.states import PromotionStage, Role
from covey.runtimes.history import RuntimeHistory
from covey.runtimes.ledger import EntryRefused, FolderLedger

router = APIRouter(prefix="/v1/runtimes", tags=["runtimes"])


@router.get("")
async def list_runtimes(context: Viewer) -> list[str]:
    """List the names of the runtimes that have been built."""
    return _ledger(context).names()


@router.get("/{name}")
async def entries(context: Viewer, name: RuntimeName) -> list[Entry]:
    """List a runtime's history, oldest first."""
    return (await _history(context, name)).entries


@router.get("/{name}/status")
async def status(context: Viewer, name: RuntimeName) -> list[BuildStatus]:
    """Give the status of each build that a stage names, from dev to production."""
    history = await _history(context, name)
    named = {build.digest: build for build in map(history.current, PromotionStage) if build}
    return [history.status(build, datetime.now(UTC)) for build in named.values()]


@router.post("/{name}", status_code=204)
async def add_entry(context: Submitter, name: RuntimeName, entry: Entry, dry_run: bool = False) -> None:
    """Add to a runtime's history.

    Only an admin may promote and roll back. `dry_run` asks whether the entry would be taken.
    """
    if isinstance(entry, Promotion | Rollback) and context.caller.role is not Role.ADMIN:
        raise HTTPException(
            403, f"only an admin may promote or roll back, and the token's role is {context.caller.role}"
        )
    try:
        await asyncio.to_thread(_ledger(context).add, name, entry, dry_run=dry_run)
    except CoveyError as error:
        raise HTTPException(409 if isinstance(error, EntryRefused) else 503, str(error)) from None
    if isinstance(entry, Promotion | Rollback) and not dry_run:
        message = f"{name}@{entry.digest}, {entry.stage}"
        await context.coordinator.db.run(events.record, entry.type, message, actor=context.caller.actor)


async def check_runtime_stage(context: RequestContext, runtime: Runtime | None) -> None:
    """Refuse a job whose runtime has not reached the stage that it claims, since nodes believe that."""
    if runtime and runtime.stage is not PromotionStage.DEV:
        history = await _history(context, runtime.name)
        if runtime != history.promoted(runtime.digest, runtime.stage):
            raise HTTPException(409, f"{runtime} is not what this coordinator has in {runtime.stage}")


async def _history(context: RequestContext, name: str) -> RuntimeHistory:
    try:
        return await asyncio.to_thread(_ledger(context).history, name)
    except CoveyError as error:
        raise HTTPException(503, str(error)) from None


def _ledger(context: RequestContext) -> FolderLedger:
    return FolderLedger(context.coordinator.home.runtimes, context.caller.actor)
