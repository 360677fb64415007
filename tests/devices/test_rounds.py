"""What the coordinator does with seats and reports, seen through devices that are played by hand."""

import statistics
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load

from covey.core.values import codec
from covey.federated.fleets.remote.payloads import to_text
from covey.protocol.client.link import Rejected
from tests.cluster import SHORT_TIMEOUTS
from tests.devices import fleet_app
from tests.devices.manual_device import ManualDevice
from tests.federated.lifecycle.test_report import contents
from tests.processes import wait_until


def manual_devices(cluster, count):
    return [ManualDevice(cluster, f"h{number}") for number in range(count)]


def test_a_round_over_selects_takes_exactly_its_goal_and_frees_the_seats_of_those_that_fail(cluster, fleet):
    failing, faulty, quick, slow, spare, second_spare = manual_devices(cluster.start_server(), 6)
    job = fleet.submit(6, padding=0, options={"clients": 3})
    offer = spare.offer()
    for hand in (failing, faulty, quick, slow):  # 130% of 3
        hand.take_seat()
    assert spare.apply(offer)["reason"] == "round 1 has all the devices that it needs"

    failing.fail()
    assert failing.check_in()["reason"] == "it has answered in round 1 already"
    spare.take_seat()
    faulty.report(float("nan"))
    second_spare.take_seat()
    for hand, w in ((quick, 1.0), (quick, 100.0), (spare, 2.0), (second_spare, 6.0)):
        assert hand.report(w)["accepted"]
    with pytest.raises(Rejected, match="the round is over"):
        slow.report()

    (line,) = fleet.lines(job)
    assert line["clients"] == ["h2", "h4", "h5"]
    assert line["failures"] == {"h0": "failed in computation: framework error", "h1": "sent NaN in 'w'"}
    assert load(cluster.finish(job)[0])["w"].tolist() == [3.0] * 3
    assert second_spare.report()["accepted"]  # though the job has ended
    (funnel,) = (event["funnel"] for event in cluster.json("events", job) if event["type"] == "round")
    assert [funnel[step] for step in ("offered", "eligible", "assigned", "reported", "accepted")] == [6, 6, 6, 5, 3]
    assert funnel["lost"] == {"computation: framework error": 1, "late": 1, "refused": 1}
    assert "1 late, 1 refused" in cluster("events", job).stdout
    assert "left out of round 1: it sent NaN" in cluster("events", job, "--device", "h1").stdout
    assert "still at work when round 1 was over" in cluster("events", job, "--device", "h3").stdout
    assert "no device 'h9'" in cluster("events", job, "--device", "h9", status=2).stderr


@pytest.mark.services
def test_a_device_that_cannot_go_on_ends_a_run_only_as_a_named_site(cluster, fleet):
    (sound,) = manual_devices(cluster.start_server(), 1)
    fleet.enrol("d0")

    def play(clients):
        job = fleet.submit(clients, padding=0)
        sound.take_seat().report()
        fleet.once("d0", "--config=fault=stop")
        return job

    (line,) = fleet.lines(play(2))
    assert line["clients"] == ["h0"]
    assert "as when its table has changed" in line["failures"]["d0"]
    told = cluster("wait", play(["h0", "d0"]), status=1).stdout
    assert "(d0) cannot go on with this run" in told
    assert fleet_app.PRIVATE_WORDS not in told


@pytest.mark.services
def test_a_deadline_ends_a_round_and_below_the_minimum_fails_it(cluster, fleet):
    first, second = manual_devices(cluster.start_server(), 2)
    job = fleet.submit(2, rounds=2, padding=0, options={"deadline": 3, "min_clients": 1})
    first.take_seat().report()
    second.take_seat()
    assert "No other eligible client answered in time" in cluster("wait", job, status=1).stdout
    assert [funnel["accepted"] for funnel in fleet.funnels(job)] == [1, 0]


@pytest.mark.services
def test_a_cancelled_job_yields_its_model_and_funnels_but_is_not_resumed(cluster, fleet):
    (hand,) = manual_devices(cluster.start_server(), 1)
    job = fleet.submit(1, rounds=2, padding=0)
    hand.take_seat().report(2.0)
    cluster("cancel", fleet.reached(job, 2))
    cluster("pull", job, "--out", "out")
    assert load((fleet.folder / "out" / "model.safetensors").read_bytes())["w"].tolist() == [2.0] * 3
    assert [funnel["accepted"] for funnel in contents(fleet.folder / "out")["funnels"]] == [1, 0]
    assert "ran on devices" in cluster("run", fleet_app.__file__, "--clients", 1, "--resume", status=2).stderr


@pytest.mark.services
def test_devices_that_enrol_during_the_run_take_the_next_index(cluster, fleet):
    founder = ManualDevice(cluster.start_server(), "m")
    job = fleet.submit(1, padding=0, options={"clients": 2, "min_clients": 2})
    founder.take_seat().report()
    wait_until(lambda: cluster.job(job)["reason"] == "waiting for devices: round 1 has 1 of 2 results")
    newcomer = ManualDevice(cluster, "a").take_seat()
    assert (newcomer.work["index"], newcomer.work["count"]) == (1, 2)
    device_in_job = f"/v1/jobs/{job}/devices/a"
    assert cluster.api("GET", device_in_job)["why"] == ["it has a task"]
    newcomer.fail("interrupted", "mains")
    assert cluster.api("GET", device_in_job)["why"] == [
        "it gave its seat in round 1 back: computation: interrupted (mains)"
    ]
    newcomer.take_seat().report()
    assert fleet.lines(job)[0]["clients"] == ["m", "a"]


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def test_seats_reports_and_limits_outlast_the_coordinator(cluster, fleet, database, request):
    flags = ["--database", request.getfixturevalue("postgres").new_database()] if database != "sqlite" else []
    a, b, c, d = manual_devices(cluster.start_server(*flags), 4)
    job = fleet.submit(4, rounds=2, padding=0, options={"clients": 2}, eligible={"max_participations": 1})

    def restart():
        cluster.kill(cluster.server)
        cluster.start_server(*flags)

    a.take_seat().report(1.0)
    b.take_seat()
    restart()
    assert a.report(50.0)["accepted"]
    assert b.report(3.0)["accepted"]
    offer = c.offer(2)
    restart()
    c.take_seat(2).report(5.0)
    assert a.apply(offer)["reason"] == "the coordinator's record bars it by max_participations"
    token = next(device["token"] for device in cluster.json("nodes") if device["name"] == "h1")
    cluster("token", "revoke", token)
    with pytest.raises(Rejected, match="revoked"):
        b.check_in()
    assert (
        "max_participations" in ManualDevice(cluster, "h1").apply(offer)["reason"]
    )  # it has joined anew, with a new key
    d.take_seat(2).report(7.0)
    assert [line["clients"] for line in fleet.lines(job)] == [["h0", "h1"], ["h2", "h3"]]
    assert load(cluster.finish(job)[0])["w"].tolist() == [6.0] * 3
    assert [funnel["accepted"] for funnel in fleet.funnels(job)] == [2, 2]


@pytest.mark.services
def test_under_local_privacy_a_seat_counts_against_the_cap_though_its_report_was_late(cluster, fleet):
    late, quick, third, _ = manual_devices(cluster.start_server(), 4)
    terms = {"padding": 0, "options": {"clients": 1}, "local": {"max_participations": 1}}
    assert "3 rounds x 2 seats take 6 clients" in cluster("wait", fleet.submit(4, rounds=3, **terms), status=1).stdout
    job = fleet.submit(4, rounds=2, **terms)
    late.take_seat()
    quick.take_seat().fail("interrupted", "mains")
    assert quick.take_seat().report()["accepted"]  # one round counts once
    with pytest.raises(Rejected, match="the round is over"):
        late.report()
    assert late.apply(third.offer(2))["reason"] == "the coordinator's record bars it by max_participations"
    third.take_seat(2).report()
    lines = fleet.lines(job)
    assert [line["clients"] for line in lines] == [["h1"], ["h2"]]
    assert lines[0]["epsilon"] == lines[1]["epsilon"]


@pytest.mark.services
def test_under_central_privacy_no_update_is_kept_and_a_viewer_is_not_told_who_took_part(cluster, fleet):
    first, second = manual_devices(cluster.start_server(), 2)
    job = fleet.submit(2, rounds=2, padding=0, private=True)
    update = codec.encode({"w": np.full(3, 0.123), "padding": np.zeros(0, np.float32)})

    def holders():
        found = []
        for path in cluster.home.rglob("*"):
            with suppress(FileNotFoundError, IsADirectoryError):
                found += [path for form in (b"".join(update), to_text(update).encode()) if form in path.read_bytes()]
        return found

    first.take_seat().report(0.123)
    assert [path.parent.name for path in holders()] == ["blobs"]
    second.take_seat().report()
    first.take_seat(2)
    wait_until(lambda: not holders())
    viewer = cluster.token("viewer")
    assert (len(fleet.funnels(job)), cluster.api("GET", f"/v1/jobs/{job}/funnels", token=viewer)) == (2, [])
    with pytest.raises(Rejected, match="needs the role submitter"):
        cluster.api("GET", f"/v1/jobs/{job}/devices/h0", token=viewer)


def test_a_round_fails_once_too_few_of_the_named_sites_are_under_the_cap(cluster, fleet):
    first, second, third = manual_devices(cluster.start_server(), 3)
    job = fleet.submit(
        ["h0", "h1", "h2"],
        rounds=3,
        padding=0,
        options={"clients": 2, "min_clients": 2},
        eligible={"max_participations": 2},
    )
    for round in (1, 2):
        for hand in (first, second):
            hand.take_seat(round).report()
    offer = third.offer(3)
    third.take_seat(3).report()
    for hand in (first, second):
        assert "max_participations" in hand.apply(offer)["reason"]
    assert "round 3 failed: train succeeded on 1 of 2 clients" in cluster("wait", job, status=1).stdout


@pytest.mark.services
def test_a_silent_device_loses_its_seat_and_a_round_with_its_minimum_goes_on_without_the_absent(cluster, fleet):
    silent, waiting, _ = manual_devices(cluster.start_server(timeouts=SHORT_TIMEOUTS), 3)
    job = fleet.submit(3, rounds=2, padding=0, options={"clients": 1, "over_selection": 1})
    silent.take_seat()
    assert "has all the devices" in waiting.check_in()["reason"]
    waiting.take_seat().report()
    assert fleet.funnels(job)[0]["lost"] == {"fell silent": 1}
    cluster("cancel", job)

    job = fleet.submit(3, padding=0)
    silent.take_seat().report()
    waiting.take_seat().report()
    assert fleet.lines(job)[0]["clients"] == ["h0", "h1"]
    assert "not checking in" not in cluster("events", job, "--device", "h0").stdout


@pytest.mark.services
def test_a_stream_uses_a_late_result_in_a_later_round_and_each_result_once(cluster, fleet):
    slow, quick, other = manual_devices(cluster.start_server(), 3)
    job = fleet.submit(3, rounds=3, padding=0, stream=2, options={"clients": 1, "relative": False})
    slow.take_seat()
    quick.take_seat()
    assert "has all the devices" in other.check_in()["reason"]
    quick.report()
    quick.take_seat(2)
    cluster.kill(cluster.server)
    cluster.start_server()
    slow.report()
    quick.report()
    lines = fleet.lines(job)
    assert [(line["clients"], line["staleness"]) for line in lines] == [(["h1"], 0), (["h0"], 1), (["h1"], 1)]


@pytest.mark.services
def test_retry_windows_grow_with_the_fleet_and_are_jittered_also_after_a_restart(cluster):
    first = ManualDevice(cluster.start_server("--check-in-rate", 0.5), "first")
    assert 1.5 <= first.check_in()["retry"]["after"] <= 4.5
    manual_devices(cluster, 19)
    cluster.kill(cluster.server)
    cluster.start_server("--check-in-rate", 0.5)
    windows = [first.check_in()["retry"]["after"] for _ in range(300)]
    assert 20 <= min(windows) < 25
    assert 55 < max(windows) <= 60
    assert statistics.mean(windows) == pytest.approx(20 / 0.5, rel=0.1)


def test_a_download_needs_a_seat_and_passes_that_are_sent_twice_count_once(cluster, fleet):
    seated, outsider = manual_devices(cluster.start_server(), 2)
    start = f"--server-file=start={cluster.covey.write('start.txt', 'for the server function alone')}"
    job = fleet.submit(2, start, padding=0, options={"deadline": 600}, eligible={"min_examples": 5})
    checkpoint, offer = seated.take_seat().work["checkpoint"], outsider.offer()
    for uri in (checkpoint["uri"], f"/v1/device/downloads/{offer['opening']}/{checkpoint['digest']}"):
        with pytest.raises(Rejected):
            outsider.link.call("GET", uri)
    for_server = cluster.job(job)["spec"]["server_files"]["start"]
    with pytest.raises(Rejected, match="does not need that blob"):
        seated.link.call("GET", checkpoint["uri"].replace(checkpoint["digest"], for_server))
    event = {"phase": "eligibility_computation", "outcome": "not_eligible", "time": 1, "detail": "min_examples"}
    told = {"id": "one", "job": job, "opening": offer["opening"], "round": 1, "events": [event]}
    outsider.check_in(passes=[told])
    outsider.check_in(passes=[told, told | {"id": "two"}])
    assert [one["id"] for one in cluster.json("events", job, "--device", "h1")["passes"]] == ["one", "two"]
    assert fleet.funnels(job)[0]["lost"] == {"not eligible (min_examples)": 1}
    with pytest.raises(Rejected, match="computation has no outcome completed"):
        outsider.check_in(passes=[told | {"events": [event | {"phase": "computation", "outcome": "completed"}]}])
    seated.report()
    assert fleet.lines(job)[0]["clients"] == ["h0"]  # long before the deadline, though h1 has declined nothing
