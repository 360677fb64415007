"""report.html, opened from the disk."""

import json
import re
import shutil
from pathlib import Path

import pytest

from covey.charts import page
from tests.dashboard import eventful_app
from tests.dashboard.viewing import MARKUP, expect
from tests.federated.lifecycle.test_report import contents

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("dashboard")]


def simulate(folder, clients, force=False, **settings):
    eventful_app.app.run(clients=clients, workers=0, out=folder / "out", resume=True, force=force, settings=settings)


def test_a_report_is_one_file_with_the_charts_and_what_it_takes_to_repeat_the_run(covey, tab):
    covey("run", eventful_app.__file__, "--clients=4", "--seed=77", f"--set=name={MARKUP}", "--out=out")
    tab.page.goto(Path(shutil.move(covey.folder / "out/report.html", covey.folder)).as_uri())
    expect(tab.chart("loss")).to_contain_text("round 3 0.125")
    tab.chart(MARKUP)
    expect(tab.section("Rounds by client").locator("li.wary", has_text="client-2")).to_contain_text("straggler")
    expect(tab.rows("Refused updates")).to_contain_text(["client-1sent NaN in 'w'"] * 3)
    expect(tab.rows("Clients left out")).to_contain_text(["client-13sent NaN in 'w'"])
    for fact in ("seed77", "rate0.5", f"name{MARKUP}", "eventful_app.py", "numpy=="):
        expect(tab.section("To repeat it")).to_contain_text(fact)
    tab.is_readable()
    assert tab.origins == {""}


def test_a_forced_resume_is_repeated_in_stages(covey, tab):
    simulate(covey.folder, clients=1, rounds=2)
    simulate(covey.folder, clients=1, force=True, rounds=3, rate=0.25)
    tab.page.goto((covey.folder / "out/report.html").as_uri())
    stages = r"First run it up to round 2.*rate0.5.*resume it with --force, from round 3.*rate0.25"
    expect(tab.section("To repeat it")).to_contain_text(re.compile(stages, re.DOTALL))
    tab.is_readable()


def test_a_private_run_shows_what_it_has_spent_and_no_client(covey, tab):
    simulate(covey.folder, clients=2, private=True)
    last = json.loads((covey.folder / "out/metrics.jsonl").read_text().splitlines()[-1])
    tab.page.goto((covey.folder / "out/report.html").as_uri())
    expect(tab.section("Privacy spent")).to_contain_text(f"Epsilon{last['epsilon']:.4g}Delta1e-5")
    tab.chart("epsilon")
    expect(tab.page.locator("main")).not_to_contain_text("client-")

    simulate(covey.folder, clients=2, force=True, rounds=4)
    tab.page.reload()
    expect(tab.section("Privacy spent")).to_contain_text("There is no epsilon: the same clients also answered train")


def test_a_stored_timeline_is_shown_among_ten_thousand_rounds(covey, tab):
    simulate(covey.folder, clients=1)
    stored = (Path(__file__).parents[1] / "stored/timeline-1.jsonl").read_text()
    later = [json.loads(stored.splitlines()[0]) | {"round": round} for round in range(3, 10_001)]
    files = {
        "timeline": stored + "\n".join(map(json.dumps, [*later, {"times": ["an app's own"]}])),
        "metrics": "\n".join(
            json.dumps({"round": round, "loss": 1 / round, "seldom": None if round % 500 else round, "never": None})
            for round in range(1, 10_001)
        ),
    }
    tab.page.goto(covey.write("long.html", page.report("long", contents(covey.folder / "out") | files)).as_uri())
    expect(tab.chart("loss")).to_contain_text("round 10,000 1e-4")
    tab.chart("seldom")
    expect(tab.section("Metrics")).to_contain_text("neverNaN")
    expect(tab.section("Refused updates")).to_contain_text("1 to 10 of 10,000")
    tab.press(tab.page.get_by_role("slider", name="Round"), "Home")
    expect(tab.page.get_by_role("list", name="Round 1, train: 3 accepted, 1 left out")).to_contain_text(
        "client-2202 ms"
    )
    assert tab.page.locator("*").count() < 500

    flat = [{"round": round, **{f"1e-{n}": 1 + round / 10**n for n in range(5, 17)}} for round in range(1, 6)]
    files = {"metrics": "\n".join(map(json.dumps, flat))}
    tab.page.goto(covey.write("flat.html", page.report("flat", contents(covey.folder / "out") | files)).as_uri())
    for name in ("1e-7", "1e-10", "1e-16"):  # uPlot's own axes hang the tab, or leave these empty
        tab.chart(name)
