"""Every outcome of every phase, each from a real device that meets a real fault or condition."""

import time
from typing import NamedTuple

import pytest

from covey.protocol.phases import OUTCOMES
from tests.devices import fleet_app, traces
from tests.devices.faulty_proxy import FaultyProxy

pytestmark = pytest.mark.services


class Case(NamedTuple):
    expected: str
    flags: str = ""
    at: str = "nowhere"  # the request that is meddled with
    by: str = ""
    screened: bool = False
    again: str = ""  # what a second pass, with no meddling, must show


def whole(phase, *outcomes):
    return " ".join(f"{phase}:{outcome}" for outcome in ("started", *outcomes, "succeeded"))


PROOF, FETCH = ("unauthorised", "attestation_record_made", "authorised"), ("uris_received", "plan_received")
ERRORS = {
    "framework": "framework_error",
    "io": "io_error",
    "argument": "invalid_argument",
    "selector": "example_selector_error",
    "stop": "failed_halted",
    "pause": "interrupted",
}
MISHAPS = {"cut": "io_error", "pause": "interrupted", "cancel": "server_aborted"}
DOWNLOADS = {**MISHAPS, "garble": "invalid_payload"}
CASES = [
    Case(
        f"{whole('initialisation', 'failed_going_on')} {whole('eligibility_check_in', 'not_configured')} "
        f"{whole('task_check_in', *FETCH)} {whole('assignment_authorisation', *PROOF)} {whole('computation')} "
        f"{whole('result_upload')} round:completed",
        "--collection=notes=unplugged",
        again="eligibility_check_in:turned_away",
    ),
    Case(f"{whole('eligibility_check_in', *FETCH)} {whole('eligibility_computation', 'eligible')}", screened=True),
    Case("initialisation:failed_halted", by="block"),
    Case("initialisation:conditions_not_met", "--min-free-disk=900T"),
    *(Case(f"eligibility_check_in:{DOWNLOADS[by]}", at="check-ins", by=by) for by in ("cut", "garble", "pause")),
    Case("eligibility_check_in:server_aborted", at="downloads", by="cancel", screened=True),
    Case("eligibility_computation:not_eligible", "--config=screening=no", screened=True),
    *(Case(f"eligibility_computation:{to}", f"--config=screening={by}", screened=True) for by, to in ERRORS.items()),
    Case("task_check_in:turned_away", at="assignments", by="cancel"),
    *(Case(f"task_check_in:{to}", at="downloads", by=by) for by, to in DOWNLOADS.items()),
    *(Case(f"computation:{to} {whole('failure_upload')}", f"--config=fault={by}") for by, to in ERRORS.items()),
    Case("computation:invalid_argument", "--config=fault=key"),
    Case(
        "result_upload:io_error",
        at="uploads",
        by="cut",
        again=f"{whole('report_authorisation', *PROOF)} round:completed",
    ),
    Case("result_upload:interrupted", at="uploads", by="pause", again="round:completed"),
    Case("result_upload:server_aborted", at="report", by="cancel"),
    *(Case(f"failure_upload:{to}", "--config=fault=framework", "failure", by) for by, to in MISHAPS.items()),
]


def test_the_cases_cover_the_vocabulary():
    expected = {event for case in CASES for event in f"{case.expected} {case.again}".split()}
    assert expected == {f"{phase}:{outcome}" for phase in OUTCOMES for outcome in OUTCOMES[phase]}


def test_the_order_of_phases_can_be_broken():
    start = ["initialisation:started", "initialisation:succeeded", "result_upload:started"]
    assert traces.is_in_order([*start, "result_upload:succeeded", "round:completed"])
    assert not traces.is_in_order([*start, "result_upload:io_error", "round:completed"])
    assert not traces.is_in_order([*start[:2], "computation:started", "computation:interrupted"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.expected.split()[0]}-{case.by or case.flags[-6:]}")
def test_outcome(lasting_fleet, case):
    fleet, cluster, name = lasting_fleet, lasting_fleet.cluster, f"d{CASES.index(case)}"
    job, folder = fleet.reached(fleet.enrol(name).submit([name], screened=case.screened)), fleet.folder / name

    def choose_fault(path):
        if case.at not in path:
            return None
        if case.by == "pause":
            (folder / "paused").touch()
            time.sleep(15)  # less than a link's patience, so only an interruption ends the pass in time
        if case.by == "cancel":
            cluster.api("POST", f"/v1/jobs/{job}/cancel")
        return "cut" if case.by == "pause" else case.by

    if case.by == "block":
        (folder / "cache").touch()
    with FaultyProxy(cluster.port, choose_fault) as proxy:
        trace = fleet.once(name, *case.flags.split(), url=proxy.url, status=2 * (case.by == "block"))
        events = traces.spelled(trace)
        assert set(case.expected.split()) <= set(events), events
        if case.by != "pause" and not case.again:  # the pass itself is sent with the next check-in
            (folder / "paused").unlink(missing_ok=True)
            if case.by == "block":
                (folder / "cache").unlink()
            cluster.api("POST", f"/v1/jobs/{job}/cancel")
            proxy.choose_fault = lambda path: None
            fleet.once(name, url=proxy.url)
            told = cluster.api("GET", f"/v1/jobs/{job}/devices/{name}")["passes"]
            assert events in map(traces.spelled, told)
    assert not any(fleet_app.PRIVATE_WORDS.encode() in body for *_, body in proxy.sent)
    if case.again:
        (folder / "paused").unlink(missing_ok=True)
        assert set(case.again.split()) <= set(traces.spelled(fleet.once(name)))
        assert fleet.lines(job)[0]["clients"] == [name]
    cluster.api("POST", f"/v1/jobs/{job}/cancel")
