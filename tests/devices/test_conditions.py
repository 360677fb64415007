import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jeepney import HeaderFields, MessageType, message_bus, new_method_return
from jeepney.io.blocking import open_dbus_connection

from covey.core.errors import UsageError
from covey.node.device.conditions import Conditions, Hours
from covey.node.device.device import CheckInSchedule
from covey.node.device.diary import Diary
from covey.node.device.trace import file_unfinished
from covey.protocol.devices.messages import Retry
from covey.protocol.states import Requirement
from tests.devices import traces


@pytest.mark.parametrize(
    "text", ["22:00-06:00", "22-6", " 22.00 \u2013 6.00", "10PM to 6am", "2200-0600", "22h00..6h00"]
)
def test_hours_are_read_as_people_write_them(text):
    assert Hours.read(text) == (22 * 60, 6 * 60)


@pytest.mark.parametrize("text", ["22", "25-3", "9:75-10", "8-8", "9-5pm", "13pm-2am"])
def test_unclear_hours_are_refused(text):
    with pytest.raises(UsageError, match="--hours takes"):
        Hours.read(text)


@given(st.lists(st.integers(0, 1439), min_size=2, max_size=2, unique=True), st.integers(0, 1439))
def test_each_minute_is_in_some_hours_or_in_the_rest_of_the_day(ends, minute):
    assert Hours(*ends).include(minute) != Hours(*reversed(ends)).include(minute)


def test_hours_and_disk_are_conditions(tmp_path):
    now = time.localtime().tm_hour
    around, later = (Hours.read(f"{(now + start) % 24}-{(now + start + 3) % 24}") for start in (-1, 6))
    assert Conditions(tmp_path, hours=[later]).unmet() == "hours"
    assert Conditions(tmp_path, hours=[later, around], min_free_disk=1).unmet() is None
    assert Conditions(tmp_path, min_free_disk=1 << 60).unmet() == "min-free-disk"


@pytest.mark.parametrize("address", ["nonsense", "unixexec:path=/bin/false"])
def test_a_bus_that_cannot_be_used_tells_nothing(tmp_path, monkeypatch, address):
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", address)
    assert "only NetworkManager can tell" in Conditions(tmp_path, [Requirement.UNMETERED]).unmet()


@pytest.mark.parametrize(
    ("reached", "added"),
    [
        ("computation:framework_error", ""),
        ("result_upload:succeeded", ""),
        ("computation:framework_error failure_upload:started", " failure_upload:interrupted"),
        ("result_upload:started report_authorisation:unauthorised", " result_upload:interrupted"),
    ],
)
def test_a_kill_interrupts_only_a_phase_that_has_not_ended(tmp_path, reached, added):
    diary, pairs = Diary(tmp_path / "device.db"), (event.split(":") for event in reached.split())
    diary.note("pass", {"id": "a", "events": [{"phase": phase, "outcome": end, "time": 1} for phase, end in pairs]})
    file_unfinished(diary)
    assert traces.spelled(traces.passes(tmp_path)[0]) == (reached + added).split()


def test_a_device_keeps_to_its_window_across_a_restart_and_an_outage(tmp_path):
    diary = Diary(tmp_path / "device.db")
    CheckInSchedule(diary).follow(Retry(after=500, spread=600))
    schedule = CheckInSchedule(diary)
    assert 490 < schedule.wait <= 500
    waits = [schedule.follow(None) or schedule.wait for _ in range(100)]
    assert 300 <= min(waits) < 400 < 800 < max(waits) <= 900
    schedule.follow(Retry(after=0, spread=600))  # as if the whole fleet had been off
    assert max(CheckInSchedule(diary).wait for _ in range(100)) > 400


@pytest.mark.services
def test_a_battery_is_read_from_the_kernels_files(fleet):
    fleet.cluster.start_server()
    fleet.enrol("a")
    mount = ("unshare", "-rm", "sh", "-c", f'mount --bind {fleet.folder}/class /sys/class && exec "$@"', "-")

    def unmet(plugged, *flags):
        for name, text in {"BAT0/capacity": "40", "AC/online": str(plugged)}.items():
            fleet.cluster.covey.write(f"class/power_supply/{name}", text)
        last = fleet.once("a", *flags, prefix=mount)["events"][-1]
        return last["detail"] if last["outcome"] == "conditions_not_met" else None

    assert unmet(0, "--require=mains") == "mains"
    assert unmet(0, "--min-battery=41") == "min-battery"
    assert unmet(0, "--min-battery=40") is None
    assert unmet(1, "--require=mains", "--min-battery=90") is None


@pytest.mark.services
def test_the_network_and_the_user_are_asked_about_over_a_real_bus(tmp_path, monkeypatch):
    address, answers = f"unix:path={tmp_path}/bus", {}
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", address)
    network, idle = (Conditions(tmp_path, [one]) for one in (Requirement.UNMETERED, Requirement.IDLE))
    assert "only NetworkManager can tell" in network.unmet()

    def serve(bus):
        with suppress(OSError):
            while message := bus.receive():
                if message.header.message_type is MessageType.method_call:
                    asked = message.header.fields[HeaderFields.path], *message.body
                    bus.send(new_method_return(message, "v", (answers[asked],)))

    metered = "/org/freedesktop/NetworkManager", "org.freedesktop.NetworkManager", "Metered"
    answers["/org/freedesktop/login1", "org.freedesktop.login1.Manager", "IdleHint"] = "b", False
    command = ["dbus-daemon", "--session", f"--address={address}", "--print-address"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        try:
            daemon.stdout.readline()
            bus = open_dbus_connection(address)
            for name in ("org.freedesktop.NetworkManager", "org.freedesktop.login1"):
                bus.send_and_get_reply(message_bus.RequestName(name))
            threading.Thread(target=serve, args=(bus,), daemon=True).start()
            found = [answers.update({metered: ("u", state)}) or network.unmet() for state in range(5)]
            assert found == [None, "unmetered", None, "unmetered", None]
            assert idle.unmet() == "idle"
        finally:
            daemon.kill()


@pytest.mark.services
def test_a_device_is_not_idle_while_others_keep_its_processors_busy(fleet):
    fleet.cluster.start_server()
    fleet.enrol("a")
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        assert fleet.once("a", "--require=idle")["events"][-1]["detail"] == "idle"
    finally:
        for spinner in spinners:
            fleet.cluster.kill(spinner)
