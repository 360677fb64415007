"""The dashboard of a real coordinator, with real jobs on real nodes."""

import re

import pytest

from covey.coordinator.store.database import Database
from covey.coordinator.store.tables import jobs
from covey.protocol.runtimes import Promotion
from tests.cluster import Cluster
from tests.dashboard import eventful_app
from tests.dashboard.viewing import MARKUP, expect
from tests.devices.conftest import Fleet
from tests.elastic.course import CRAWL, Course
from tests.runtimes.test_history import DIGESTS, build, result

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("dashboard")]


@pytest.fixture(scope="module")
def cluster(lasting_cluster):
    return lasting_cluster.start_nodes(4, "--accept=federated", "--accept=elastic", "--accept=custom")


def test_only_a_reader_gets_in_and_only_while_the_token_lasts(cluster, tab):
    for token, problem in [("covey_wrong", "unknown"), ("a b", "not a token"), (cluster.token("node"), "role is node")]:
        tab.sign_in(cluster, token=token)
        expect(tab.page.get_by_role("alert")).to_contain_text(problem)
    tab.is_readable()
    viewer = cluster.api("POST", "/v1/tokens", {"role": "viewer"})
    tab.sign_in(cluster, "nodes", viewer["token"])
    expect(tab.rows("Nodes")).to_contain_text(["n0online"])
    tab.page.reload()
    expect(tab.rows("Nodes")).to_contain_text(["n0online"])
    cluster.api("DELETE", f"/v1/tokens/{viewer['id']}")
    expect(tab.page.get_by_role("alert")).to_contain_text("revoked")

    tab.sign_in(cluster)
    tab.press(tab.button("Sign out"))
    expect(tab.page.get_by_label("Token")).to_be_focused()
    assert tab.page.evaluate("[sessionStorage.length, localStorage.length, document.cookie]") == [0, 0, ""]


def test_a_waiting_job_says_why_and_is_cancelled_by_keyboard_by_those_who_may(cluster, tab):
    script = cluster.covey.write("idle.py", "")
    id = cluster("submit", script, "--replicas=99", f"--name={MARKUP}", "--detach").stdout.strip()
    tab.sign_in(cluster, "jobs", cluster.token("viewer"))
    expect(tab.rows("Jobs").first).to_contain_text(f"queued {cluster.job(id)['reason']}")
    tab.is_readable()
    tab.press(tab.page.get_by_role("link", name=MARKUP))
    expect(tab.page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(tab.button("Cancel job")).to_have_count(0)

    tab.button("Sign out").click()
    tab.sign_in(cluster, f"jobs/{id}", cluster.token("submitter"))
    tab.press(tab.button("Cancel job"))
    tab.press(tab.button("Keep it"))
    assert cluster.job(id)["state"] == "queued"
    tab.press(tab.button("Cancel job"))
    tab.press(tab.button("Yes, cancel it"))
    expect(tab.page.locator(".title .badge")).to_have_text("cancelled")
    assert cluster.job(id)["state"] == "cancelled"


def test_a_long_log_shows_its_end_as_a_terminal_would(cluster, tab):
    script = cluster.covey.write("loud.py", r"print(*range(100_000), '1%\r\x1b[32m100%\x1b[0m', sep='\n')")
    id = cluster("submit", script, "--detach").stdout.strip()
    tab.sign_in(cluster, f"jobs/{id}")
    expect(tab.section("Log")).to_contain_text("99998 99999 100%")
    expect(tab.section("Log")).to_contain_text(f"covey logs {id}")
    assert int(tab.section("Log").locator("pre").inner_text().split()[0]) > 70_000


def test_a_federated_run_is_followed_live_and_compared_with_another(cluster, tab, tmp_path):
    id = cluster.submit(eventful_app.__file__, "--clients=4", f"--set=gate={tmp_path}/gate", f"--set=name={MARKUP}")
    tab.sign_in(cluster, f"jobs/{id}")
    expect(tab.chart("loss")).to_contain_text("round 2 0.25")
    (tmp_path / "gate").touch()
    expect(tab.chart("loss")).to_contain_text("round 3 0.125")
    expect(tab.page.locator(".title .badge")).to_have_text("succeeded")
    tab.press(tab.chart("loss").get_by_role("img"), "Home")
    expect(tab.chart("loss")).to_contain_text("round 1 0.5")
    tab.chart(MARKUP)
    expect(tab.section("Log")).to_contain_text(f"{MARKUP} 3")
    expect(tab.page.get_by_role("list", name="Round 3").locator("li", has_text="n2")).to_contain_text("straggler")
    expect(tab.rows("Refused updates")).to_contain_text([f"Round {round}n1sent NaN in 'w'" for round in (3, 2, 1)])
    tab.is_readable()
    with tab.page.expect_download() as saved:
        tab.press(tab.button("Save report"))
    assert '"state": "succeeded"' in saved.value.path().read_text()

    cluster.submit(eventful_app.__file__, "--clients=1", "--set=rate=0.9")
    tab.page.get_by_role("link", name="Jobs").click()
    for box in (0, 1):
        tab.press(tab.page.get_by_role("checkbox", name="Compare eventful").nth(box), "Space")
    tab.press(tab.button("Compare 2"))
    expect(tab.chart("loss")).to_contain_text(re.compile(r"round 3.* 0\.001.* 0\.125"))
    expect(tab.rows("Runs").first).to_contain_text("rate=0.9")
    tab.is_readable()


def test_an_elastic_job_shows_its_throughput_goodput_and_restarts(cluster, tab, tmp_path):
    course = Course(tmp_path / "course")
    script = course.script(each_step=f"state.log(seen=step)\n{CRAWL}")
    id = cluster("launch", "--detach", "--max-restarts=1", *script).stdout.strip()
    tab.sign_in(cluster, f"jobs/{id}")
    course.kill(0, after=3)
    expect(tab.rows("Restarts")).to_contain_text(["SIGKILL"])
    tab.chart("Samples a second")
    tab.chart("seen")
    course.open("run")
    expect(tab.page.locator(".title .badge")).to_have_text("succeeded")
    course.result()
    goodput = cluster.job(id)["training"]["goodput"]
    expect(tab.section("Training")).to_contain_text(f"Step153Goodput{goodput:.1%}Restarts1")
    tab.is_readable()


def test_devices_show_as_a_funnel_here_and_in_the_report(covey, tab):
    fleet = Fleet(Cluster(covey).start_server()).enrol("a", "b", "c")
    id = fleet.reached(fleet.submit(["a", "b", "c"], screened=True, options={"clients": 2}))
    tab.sign_in(fleet.cluster, f"jobs/{id}")
    fleet.once("c", "--config=screening=no")
    fleet.start("a", "b")
    fleet.lines(id)
    (funnel,) = fleet.funnels(id)
    stages = [f"{stage}{funnel[stage]}" for stage in ("offered", "eligible", "assigned", "reported", "accepted")]
    bars = tab.page.get_by_role("list", name="All rounds").get_by_role("listitem")
    expect(bars).to_have_text([*stages, *(f"lost: {why}{count}" for why, count in funnel["lost"].items())])
    assert (funnel["offered"], funnel["accepted"]) == (3, 2)
    tab.is_readable()
    tab.page.goto((covey.folder / id / "report.html").as_uri())
    expect(bars).to_contain_text(stages)


def test_a_runtime_shows_its_stages_and_checks(cluster, tab):
    old, new = DIGESTS
    failed = result(new, "failed").model_copy(update={"detail": MARKUP})
    for entry in (build(old), result(old, "passed"), Promotion(digest=old, stage="gamma"), build(new), failed):
        cluster.api("POST", "/v1/runtimes/tiny", entry.model_dump(mode="json"))
    tab.sign_in(cluster, "runtimes")
    expect(tab.page.locator(".build")).to_contain_text([f"{new[:19]}dev", f"{old[:19]}gamma"])
    expect(tab.rows(f"Checks of {new[:19]}")).to_contain_text([f"unitfailed{MARKUP}"])
    expect(tab.rows(f"Checks of {old[:19]}")).to_contain_text(["unitpassed"])
    tab.is_readable()


def test_ten_thousand_jobs_are_paged_and_searched_across_a_crash_of_the_coordinator(covey, tab):
    cluster = Cluster(covey).start_server()
    cluster("submit", covey.write("idle.py", ""), "--detach")
    tab.sign_in(cluster)
    expect(tab.rows("Jobs")).to_have_count(1)
    cluster.kill(cluster.server)
    expect(tab.page.get_by_role("status")).to_contain_text("not answering")

    def fill(db):
        first = dict(db.execute(jobs.select()).mappings().one())
        copies = [{"number": 2 + at, "id": f"{at:010}", "name": f"sweep_{at}"} for at in range(10_000)]
        db.execute(jobs.insert(), [first | copy for copy in copies])

    database = Database(f"sqlite:///{cluster.home}/covey.db")
    database.run_now(fill)
    database.close()
    cluster.start_server()
    expect(tab.rows("Jobs").first).to_contain_text("sweep_9999")
    expect(tab.page.get_by_role("status")).to_be_empty()
    expect(tab.rows("Jobs")).to_have_count(50)
    tab.press(tab.button("Older"))
    expect(tab.rows("Jobs").first).to_contain_text("sweep_9949")
    tab.page.go_back()
    expect(tab.rows("Jobs").first).to_contain_text("sweep_9999")
    tab.page.get_by_label("Name or id").fill("SWEEP_123")
    expect(tab.rows("Jobs")).to_have_count(11)
    tab.page.get_by_label("Kind").select_option("elastic")
    expect(tab.page.get_by_text("No job matches.")).to_be_visible()
    tab.page.get_by_role("link", name="Jobs").click()
    expect(tab.page.get_by_label("Name or id")).to_be_empty()
    tab.page.goto(f"{cluster.url}/#/jobs/.")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("No such job")


def test_a_node_that_dies_goes_to_the_top_as_offline(cluster, tab):
    cluster.start_node("zulu", "--accept=custom")
    tab.sign_in(cluster, "nodes")
    expect(tab.rows("Nodes").last).to_contain_text("zuluonline")
    cluster.kill(cluster.nodes.pop("zulu"))
    expect(tab.rows("Nodes").first).to_contain_text("zuluoffline")
    tab.is_readable()
