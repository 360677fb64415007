"""What `covey events` and `covey nodes` show of devices."""

import urllib.parse
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from covey.cli.output import cell, print_json, print_table
from covey.core.console.terminal import printable
from covey.core.errors import counted
from covey.protocol.client.link import Link, Rejected
from covey.protocol.phases import FUNNEL_STEPS, PhaseOutcome, spell

_SHOWN_PASSES = 5


def as_nodes(link: Link) -> list[dict[str, Any]]:
    """Fetch all devices, with the fields that a node's row has."""
    found: list[dict[str, Any]] = []
    with suppress(Rejected):  # an older coordinator has none
        while page := link.call("GET", f"/v1/devices?after={urllib.parse.quote(found[-1]['name'] if found else '')}"):
            found += page
    return [{"device": True, "accept": ["federated"], "version": "", **device} for device in found]


def funnels(link: Link, job: str) -> list[dict[str, Any]]:
    """Fetch a job's funnels: for each round, how many devices got as far as each step."""
    found: list[dict[str, Any]] = []
    with suppress(Rejected):
        while page := link.call("GET", f"/v1/jobs/{job}/funnels?offset={len(found)}"):
            found += page
    return found


def as_event(funnel: dict[str, Any], job: str) -> dict[str, Any]:
    """A funnel in the shape of an event, for `covey events --json`."""
    message = f"round {funnel['round']}: " + ", ".join(f"{funnel[step]} {step}" for step in FUNNEL_STEPS)
    return {
        "id": None,
        "time": funnel["time"],
        "job": job,
        "type": "round",
        "actor": None,
        "message": message,
        "funnel": funnel,
    }


def print_funnels(found: list[dict[str, Any]]) -> None:
    """Print a row for each funnel."""
    rows = [
        {
            **funnel,
            "round": f"{funnel['round']}" + (f" of loop {funnel['loop']}" if funnel["loop"] > 1 else ""),
            "task": funnel["task"] + (f", secure stage {funnel['stage']}" if funnel["stage"] > 1 else ""),
            "lost": [f"{times} {what}" for what, times in funnel["lost"].items()],
        }
        for funnel in found
    ]
    print_table(rows, ("round", "task", "goal", *FUNNEL_STEPS, "lost"), False)


def print_device(link: Link, job: str, name: str, as_json: bool) -> None:
    """Print what a device has contributed to a job, why it is not contributing, and its latest passes."""
    status = link.call("GET", f"/v1/jobs/{job}/devices/{urllib.parse.quote(name, safe='', errors='replace')}")
    if as_json:
        return print_json(status)
    count, seen = status["contributions"], status["seen"]
    heard = f"was last heard at {cell('time', seen)}" if seen else "has not been heard since the coordinator started"
    print(printable(f"{name} has contributed {counted(count, 'time')}, and {heard}"))
    for line in status["why"]:
        print(f"  {cell('why', line)}")
    rows = [
        {
            "time": datetime.fromtimestamp(event["time"], UTC).isoformat(),
            "round": one["round"],
            "event": spell(event["phase"], event["outcome"], event["detail"])
            + (f", {one['times']} times" if one["times"] > 1 and event is one["events"][-1] else ""),
        }
        for one in status["passes"][-_SHOWN_PASSES:]
        for event in one["events"]
        if event["outcome"] != PhaseOutcome.STARTED
    ]
    if rows:
        print()
        print_table(rows, ("time", "round", "event"), False)
    return None
