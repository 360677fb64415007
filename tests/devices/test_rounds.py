"""What the coordinator does with seats and reports, seen through devices that are played by hand."""

import statistics

import pytest
from safetensors.numpy import load

from covey.protocol.link import Rejected
from tests.devices import fleet_app
from tests.devices.hand import Hand
from tests.federated.test_report import contents
from tests.processes import wait_until


def hands(cluster, count):
    return [Hand(cluster, f"h{number}") for number in range(count)]


def test_a_round_over_selects_takes_exactly_its_goal_and_frees_the_seats_of_those_that_fail(cluster, fleet):
    failing, faulty, quick, slow, spare, second_spare = hands(cluster.start_server(), 6)
    job = fleet.submit(6, padding=0, options={"clients": 3})
    offer = spare.offer()
    for hand in (failing, faulty, quick, slow):  # 130% of 3
        hand.sit()
    assert spare.apply(offer)["reason"] == "round 1 has all the devices that it needs"

    failing.fail()
    assert failing.check_in()["reason"] == "it has answered in round 1 already"
    spare.sit()
    faulty.report(float("nan"))
    second_spare.sit()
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
    (sound,) = hands(cluster.start_server(), 1)
    fleet.enrol("d0")

    def play(clients):
        job = fleet.submit(clients, padding=0)
        sound.sit().report()
        fleet.once("d0", "--config=fault=stop")
        return job

    (line,) = fleet.lines(play(2))
    assert line["clients"] == ["h0"]
    assert "as when its table has changed" in line["failures"]["d0"]
    told = cluster("wait", play(["h0", "d0"]), status=1).stdout
    assert "(d0) cannot go on with this run" in told
    assert fleet_app.SECRET not in told


@pytest.mark.services
def test_a_deadline_ends_a_round_and_below_the_minimum_fails_it(cluster, fleet):
    first, second = hands(cluster.start_server(), 2)
    job = fleet.submit(2, rounds=2, padding=0, options={"deadline": 3, "min_clients": 1})
    first.sit().report()
    second.sit()
    assert "No other eligible client answered in time" in cluster("wait", job, status=1).stdout
    assert [funnel["accepted"] for funnel in fleet.funnels(job)] == [1, 0]


@pytest.mark.services
def test_a_cancelled_job_yields_its_model_and_funnels_but_is_not_resumed(cluster, fleet):
    (hand,) = hands(cluster.start_server(), 1)
    job = fleet.submit(1, rounds=2, padding=0)
    hand.sit().report(2.0)
    cluster("cancel", fleet.reached(job, 2))
    cluster("pull", job, "--out", "out")
    assert load((fleet.folder / "out" / "model.safetensors").read_bytes())["w"].tolist() == [2.0] * 3
    assert [funnel["accepted"] for funnel in contents(fleet.folder / "out")["funnels"]] == [1, 0]
    assert "ran on devices" in cluster("run", fleet_app.__file__, "--clients", 1, "--resume", status=2).stderr


@pytest.mark.services
def test_devices_that_enrol_during_the_run_take_the_next_index(cluster, fleet):
    founder = Hand(cluster.start_server(), "m")
    job = fleet.submit(1, padding=0, options={"clients": 2, "min_clients": 2})
    founder.sit().report()
    wait_until(lambda: cluster.job(job)["reason"] == "waiting for devices: round 1 has 1 of 2 results")
    newcomer = Hand(cluster, "a").sit()
    assert (newcomer.work["index"], newcomer.work["count"]) == (1, 2)
    standing = f"/v1/jobs/{job}/devices/a"
    assert cluster.api("GET", standing)["why"] == ["it has a task"]
    newcomer.fail("interrupted", "mains")
    assert cluster.api("GET", standing)["why"] == ["it gave its seat in round 1 back: computation: interrupted (mains)"]
    newcomer.sit().report()
    assert fleet.lines(job)[0]["clients"] == ["m", "a"]


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def test_seats_reports_and_limits_outlast_the_coordinator(cluster, fleet, database, request):
    flags = ["--database", request.getfixturevalue("postgres").new_database()] if database != "sqlite" else []
    a, b, c, d = hands(cluster.start_server(*flags), 4)
    job = fleet.submit(4, rounds=2, padding=0, options={"clients": 2}, eligible={"max_participations": 1})

    def restart():
        cluster.kill(cluster.server)
        cluster.start_server(*flags)

    a.sit().report(1.0)
    b.sit()
    restart()
    assert a.report(50.0)["accepted"]
    assert b.report(3.0)["accepted"]
    offer = c.offer(2)
    restart()
    c.sit(2).report(5.0)
    assert a.apply(offer)["reason"] == "the coordinator's record bars it by max_participations"
    token = next(device["token"] for device in cluster.json("nodes") if device["name"] == "h1")
    cluster("token", "revoke", token)
    with pytest.raises(Rejected, match="revoked"):
        b.check_in()
    assert "max_participations" in Hand(cluster, "h1").apply(offer)["reason"]  # it has joined anew, with a new key
    d.sit(2).report(7.0)
    assert [line["clients"] for line in fleet.lines(job)] == [["h0", "h1"], ["h2", "h3"]]
    assert load(cluster.finish(job)[0])["w"].tolist() == [6.0] * 3
    assert [funnel["accepted"] for funnel in fleet.funnels(job)] == [2, 2]


@pytest.mark.services
def test_under_local_privacy_a_seat_counts_against_the_cap_though_its_report_was_late(cluster, fleet):
    late, quick, third, _ = hands(cluster.start_server(), 4)
    terms = {"padding": 0, "options": {"clients": 1}, "local": {"max_participations": 1}}
    assert "3 rounds x 2 seats take 6 clients" in cluster("wait", fleet.submit(4, rounds=3, **terms), status=1).stdout
    job = fleet.submit(4, rounds=2, **terms)
    late.sit()
    quick.sit().fail("interrupted", "mains")
    assert quick.sit().report()["accepted"]  # one round counts once
    with pytest.raises(Rejected, match="the round is over"):
        late.report()
    assert late.apply(third.offer(2))["reason"] == "the coordinator's record bars it by max_participations"
    third.sit(2).report()
    lines = fleet.lines(job)
    assert [line["clients"] for line in lines] == [["h1"], ["h2"]]
    assert lines[0]["epsilon"] == lines[1]["epsilon"]


def test_a_round_fails_once_too_few_of_the_named_sites_are_under_the_cap(cluster, fleet):
    first, second, third = hands(cluster.start_server(), 3)
    job = fleet.submit(
        ["h0", "h1", "h2"],
        rounds=3,
        padding=0,
        options={"clients": 2, "min_clients": 2},
        eligible={"max_participations": 2},
    )
    for round in (1, 2):
        for hand in (first, second):
            hand.sit(round).report()
    offer = third.offer(3)
    third.sit(3).report()
    for hand in (first, second):
        assert "max_participations" in hand.apply(offer)["reason"]
    assert "round 3 failed: train succeeded on 1 of 2 clients" in cluster("wait", job, status=1).stdout


@pytest.mark.services
def test_a_silent_device_loses_its_seat_and_a_round_with_its_minimum_goes_on_without_the_absent(cluster, fleet):
    silent, waiting, _ = hands(cluster.start_server(), 3)
    job = fleet.submit(3, rounds=2, padding=0, options={"clients": 1, "over_selection": 1})
    silent.sit()
    assert "has all the devices" in waiting.check_in()["reason"]
    waiting.sit().report()
    assert fleet.funnels(job)[0]["lost"] == {"fell silent": 1}
    cluster("cancel", job)

    job = fleet.submit(3, padding=0)
    silent.sit().report()
    waiting.sit().report()
    assert fleet.lines(job)[0]["clients"] == ["h0", "h1"]
    assert "not checking in" not in cluster("events", job, "--device", "h0").stdout


@pytest.mark.services
def test_a_stream_uses_a_late_result_in_a_later_round_and_each_result_once(cluster, fleet):
    slow, quick, other = hands(cluster.start_server(), 3)
    job = fleet.submit(3, rounds=3, padding=0, stream=2, options={"clients": 1, "relative": False})
    slow.sit()
    quick.sit()
    assert "has all the devices" in other.check_in()["reason"]
    quick.report()
    quick.sit(2)
    cluster.kill(cluster.server)
    cluster.start_server()
    slow.report()
    quick.report()
    lines = fleet.lines(job)
    assert [(line["clients"], line["staleness"]) for line in lines] == [(["h1"], 0), (["h0"], 1), (["h1"], 1)]


@pytest.mark.services
def test_retry_windows_grow_with_the_fleet_and_are_jittered_also_after_a_restart(cluster):
    first = Hand(cluster.start_server("--check-in-rate", 0.5), "first")
    assert 1.5 <= first.check_in()["retry"]["after"] <= 4.5
    hands(cluster, 19)
    cluster.kill(cluster.server)
    cluster.start_server("--check-in-rate", 0.5)
    windows = [first.check_in()["retry"]["after"] for _ in range(300)]
    assert 20 <= min(windows) < 25
    assert 55 < max(windows) <= 60
    assert statistics.mean(windows) == pytest.approx(20 / 0.5, rel=0.1)


def test_a_download_needs_a_seat_and_passes_that_are_sent_twice_count_once(cluster, fleet):
    seated, outsider = hands(cluster.start_server(), 2)
    job = fleet.submit(2, padding=0, options={"deadline": 600}, eligible={"min_examples": 5})
    checkpoint, offer = seated.sit().work["checkpoint"], outsider.offer()
    for uri in (checkpoint["uri"], f"/v1/device/downloads/{offer['opening']}/{checkpoint['digest']}"):
        with pytest.raises(Rejected):
            outsider.link.call("GET", uri)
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
