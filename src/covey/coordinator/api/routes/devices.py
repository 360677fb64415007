"""Enrolling devices, listing them, and seeing why each did or did not contribute."""

import heapq

from fastapi import APIRouter, HTTPException

from covey.coordinator.api.gate import Joiner, RequestContext, Viewer
from covey.coordinator.api.routes.jobs import Limit, find_job
from covey.coordinator.federated.secret_exchanges import has_secret_cohorts
from covey.coordinator.store import devices
from covey.protocol.devices.messages import DeviceEnrolment, DeviceInJob, DeviceStatus, Funnel
from covey.protocol.fields import Count, Id, Name
from covey.protocol.states import Role

router = APIRouter(prefix="/v1", tags=["devices"])


@router.post("/devices", status_code=204)
async def enrol(context: Joiner, enrolment: DeviceEnrolment) -> None:
    """Enrol a device, with its public key and the hash of the credential that it has made."""
    coordinator = context.coordinator
    await coordinator.dispatch.batch_writer.flush()  # what is left of a revoked device of this name
    coordinator.dispatch.registry.add(await coordinator.db.run(devices.enrol, enrolment, context.caller.actor))


@router.get("/devices")
async def list_devices(context: Viewer, after: str = "", limit: Limit = 1000) -> list[DeviceStatus]:
    """List the devices in name order. For the next page, give the last name as `after`."""
    dispatch = context.coordinator.dispatch
    names = heapq.nsmallest(limit, (name for name in dispatch.registry.by_name if name > after))
    return [dispatch.status(dispatch.registry.by_name[name]) for name in names]


@router.get("/jobs/{id}/funnels")
async def funnels(context: Viewer, id: Id, offset: Count = 0, limit: Limit = 1000) -> list[Funnel]:
    """List how far devices got in each exchange, oldest first. A viewer gets none under central privacy."""
    await find_job(context, id)
    if _is_withheld(context, id):
        return []
    await context.coordinator.dispatch.batch_writer.flush()
    return await context.coordinator.db.run(devices.funnels_of, id, offset, limit)


@router.get("/jobs/{id}/devices/{name:path}")
async def device_in_job(context: Viewer, id: Id, name: Name) -> DeviceInJob:
    """Say what one device has contributed to a job, and what has kept it from contributing."""
    job, dispatch, db = await find_job(context, id), context.coordinator.dispatch, context.coordinator.db
    if _is_withheld(context, id):
        raise HTTPException(403, "under CentralDP, what each device has done needs the role submitter or admin")
    await dispatch.batch_writer.flush()
    device, member = dispatch.registry.by_name.get(name), await db.run(devices.member, id, name)
    if not (device or member):
        raise HTTPException(404, f"there is no device {name!r}; `covey nodes` lists them")
    passes = [
        one
        for one in await db.run(devices.passes_of, name)
        if one.job == id or (not one.job and one.events[-1].time >= job.submitted.timestamp())
    ]
    why = [] if member else ["it is not among this job's devices"]
    if member and member.remark:
        why.append(member.remark)
    if passes:
        last = passes[-1]
        why.append(f"its last pass{f', in round {last.round},' if last.round else ''} ended in {last.ending()}")
    status = dispatch.status(device) if device else None
    if not (device and status):
        why.append("it has been revoked")
    elif device.trouble:
        why.append(device.trouble)
    elif member and id in dispatch.device_jobs:
        if not status.online:
            why.append("it is not checking in: it is off, out of reach, or its owner's conditions are not met")
        elif dispatch.device_jobs[id].population.is_working(name) or device.answer:
            why.append(f"its last check-in was turned away: {device.answer}" if device.answer else "it has a task")
    return DeviceInJob(
        name=name,
        why=why or ["it has not been offered a round"],
        contributions=member.contributions if member else 0,
        seen=status.seen if status else None,
        passes=passes,
    )


def _is_withheld(context: RequestContext, id: str) -> bool:
    return context.caller.role is Role.VIEWER and has_secret_cohorts(context.coordinator.home.job(id))
