"""Reading a device's own record, and the order that every pass must keep."""

import json
import re
import sqlite3
from contextlib import closing

# Written apart from the product: each phase's events, and then which phase may follow which.
_FAULT = "(io_error|interrupted|server_aborted)"
_MISHAP = f"(turned_away|invalid_payload|{_FAULT})"
_ERROR = "(framework_error|io_error|invalid_argument|example_selector_error|failed_halted|interrupted)"


def _phase(name, middle, end):
    return f"{name}:started {middle}{name}:{end} "


def _proof(name):
    answered = f"({name}:attestation_record_made ({name}:unauthorised |{name}:authorised {name}:succeeded )?)?"
    return f"({name}:started {name}:unauthorised {answered})*"


def _fetch(name):
    return f"({name}:uris_received ({name}:plan_received )?)?"


_START = "initialisation:started (initialisation:failed_going_on )*initialisation:"
_ELIGIBILITY = f"(eligibility_check_in:not_configured |{_fetch('eligibility_check_in')})"
_ASSIGNMENT = _proof("assignment_authorisation") + _fetch("task_check_in")
_FAILURE = _phase("failure_upload", _proof("report_authorisation"), f"(succeeded|{_FAULT})")
_RESULT = "result_upload:started " + _proof("report_authorisation")
_RESULT += f"(result_upload:{_FAULT} |result_upload:succeeded (round:completed )?)"
_COMPUTATION = f"computation:started (computation:{_ERROR} ({_FAILURE})?|computation:succeeded {_RESULT})"
_TASK = f"task_check_in:started {_ASSIGNMENT}"
_TASK += f"(task_check_in:{_MISHAP} ({_FAILURE})?|task_check_in:succeeded {_COMPUTATION})"
_ELIGIBLE = _phase("eligibility_computation", "eligibility_computation:eligible ", "succeeded")
_BARRED = _phase("eligibility_computation", "", f"(not_eligible|{_ERROR})")
_CHECK_IN = f"eligibility_check_in:started {_ELIGIBILITY}"
_CHECK_IN += f"(eligibility_check_in:{_MISHAP} |eligibility_check_in:succeeded ({_BARRED}|({_ELIGIBLE})?{_TASK}))"
ORDER = re.compile(f"{_START}(failed_halted |conditions_not_met |succeeded ({_RESULT}|{_CHECK_IN}))")


def spelled(trace):
    return [f"{event['phase']}:{event['outcome']}" for event in trace["events"]]


def is_in_order(events):
    return bool(ORDER.fullmatch("".join(f"{event} " for event in events)))


def rows(folder, query):
    with closing(sqlite3.connect(folder / "device.db")) as db:
        return db.execute(query).fetchall()


def passes(folder):
    return [json.loads(trace) for (trace,) in rows(folder, "SELECT trace FROM passes ORDER BY number")]
