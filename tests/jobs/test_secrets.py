"""Each kind of job gets a marker in every place for a secret. It must reach the job, and nobody else."""

import json
import re
from contextlib import closing

import pytest

from covey.charts import page
from covey.coordinator.store import jobs, tables
from covey.coordinator.store.database import Database
from covey.jobs.tracking import trackers
from covey.protocol.client.link import Link, Rejected
from covey.protocol.submission import Submission
from tests.processes import wait_until

# Any four characters of it in a row count as a leak.
MARKER = "Zq7Xw9Jv3Kp"
LEAK = re.compile("|".join(MARKER[at : at + 4] for at in range(len(MARKER) - 3)))

SCRIPT = f"""
    import os, sys
    given = [os.environ["GIVEN"], os.environ["HF_TOKEN"], os.environ["DB"], *sys.argv[1:]]
    print("markers:", str(given).count({MARKER!r}), "debug:", os.environ["DEBUG"], given)
    open(os.environ["AIP_CHECKPOINT_DIR"] + "saved", "w").close()
    raise ValueError(" ".join(given[:2] * 200))
"""
FLAGS = ("--secret=GIVEN", f"--env=HF_TOKEN=b{MARKER}", f"--env=DB=pg://me:c{MARKER}@db", "--env=DEBUG=1")
ARGUMENTS = ("--api-key", f"d{MARKER}", f"--hf_token=e{MARKER}", f"a{MARKER}")

APP = f"""
    import os
    from covey.federated import App, Result

    app = App()
    print("at import:", os.environ.get("OWNERS_TOKEN"))
    DEFAULT = "f{MARKER}"  # an app that plainly writes out a token is not sent

    @app.task
    def count(client, words):
        words = [*words, client.config["db_password"]]
        print("task:", words)
        if client.index:
            raise ValueError(" ".join(words * 100))
        return Result(float(str(words).count({MARKER!r})))

    @app.server
    def main(run, api_key: str, db: dict, token=DEFAULT, max_tokens="plenty", rounds=1):
        words = [api_key, db["url"], token]
        os.system(f"echo server: {{api_key}} {{token}} {{max_tokens}}")
        for _ in run.rounds(rounds):
            run.log(markers=run.gather(count.bind(words), min_clients=1).value, source=db["url"])
        raise ValueError(" ".join(words * 100))
"""
SETTINGS = (f"--set=api_key=g{MARKER}", f'--set=db={{"url": "https://host/a?sig=h{MARKER}"}}')


def text_in(*folders):
    """Of all their files, but for uploads: the code names the marker."""
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file() and "inbox" not in path.parts]
    return "".join(f"{path}\n{path.read_text(errors='replace')}\n" for path in paths)


def leaks(text):
    return [text[max(found.start() - 60, 0) : found.end() + 20] for found in LEAK.finditer(text)][:3]


def seen_by_a_viewer(cluster, id):
    with Link(cluster.url, cluster.token("viewer")) as link:
        job = f"/v1/jobs/{id}"
        paths = ["/v1/jobs", "/v1/nodes", "/metrics", job]
        paths += [f"{job}/{part}" for part in ("log", "events", "advice", "funnels", "pull")]
        paths += [f"{job}/outputs/{output['name']}" for output in link.call("GET", f"{job}/outputs")]
        seen = ""
        for path in paths:
            with link.request("GET", path) as response:
                seen += response.read().decode(errors="replace")
        return seen


@pytest.mark.services
def test_no_kind_of_job_shows_a_secret_or_leaves_it_on_the_coordinator(cluster, covey):
    cluster.start_server("--pass-env=OWNERS_TOKEN", env={"OWNERS_TOKEN": f"l{MARKER}"})
    flags = ("--accept=federated", "--accept=custom", "--accept=elastic", "--cpu=2", "--share-logs")
    cluster.start_nodes(2, *flags, f"--config=db_password=i{MARKER}")
    covey.write("train.py", SCRIPT)
    covey.write("app.py", APP)
    env = cluster.env | {"GIVEN": f"a{MARKER}"}
    commands = {
        "markers: 7 debug: 1": ("submit", "train.py", *FLAGS, f"--hyperparameter=password=j{MARKER}", "--", *ARGUMENTS),
        "markers: 6 debug: 1": ("launch", *FLAGS, "train.py", *ARGUMENTS),
        '"markers": 4.0': ("run", "app.py", "--clients=2", *SETTINGS),
    }
    started = {
        sign: covey.start(verb, f"--name={verb}", f"--out=pulled/{verb}", *words, env=env)
        for sign, (verb, *words) in commands.items()
    }
    said = {sign: "".join(process.communicate(timeout=150)) for sign, process in started.items()}
    listed = {job["name"]: job for job in cluster.api("GET", "/v1/jobs")}
    for sign, (verb, *_) in commands.items():
        seen = seen_by_a_viewer(cluster, listed[verb]["id"])
        assert (listed[verb]["state"], sign in seen, "ValueError: ***" in said[sign]) == ("failed", True, True)
        assert not leaks(seen + said[sign])
        assert "sha256:" not in seen
    assert ("task: ['***'," in seen, "server: *** *** plenty" in seen, "at import: ***" in seen) == (True,) * 3
    assert listed["submit"]["spec"]["env"] == dict.fromkeys(("HF_TOKEN", "DB", "DEBUG"), "***")
    with pytest.raises(Rejected, match="from a job's description"):
        cluster.api("POST", "/v1/jobs", {"name": "again", "spec": listed["run"]["spec"]})

    wait_until(lambda: not any(cluster.home.glob("jobs/*/app")) and not any(cluster.home.glob("jobs/*/blobs")))
    assert not leaks(text_in(cluster.home, covey.folder / "pulled") + cluster.log("server"))


def test_launch_masks_secrets_with_no_coordinator(covey):
    covey.write("train.py", SCRIPT)
    done = covey("launch", "--out=out", *FLAGS, "train.py", *ARGUMENTS, env={"GIVEN": f"a{MARKER}"}, status=1)
    assert done.stdout.startswith("markers: 6 debug: 1 ['***', '***', 'pg://me:***@db', '--api-key', '***',")
    assert "failed with ValueError: *** ***" in done.stderr
    assert not leaks(done.stdout + done.stderr + text_in(covey.folder / "out"))


def test_a_simulation_masks_its_secrets_and_a_resume_still_compares_them(covey):
    covey.write("app.py", APP)
    covey.write("sites.toml", f'db_password = "i{MARKER}"\n[north]\n[south]')
    command = ("run", "app.py", "--sites=sites.toml", "--workers=1", "--out=out", *SETTINGS)
    first = covey(*command, status=1)
    assert "server: *** *** plenty" in first.stdout
    assert json.loads((covey.folder / "out/metrics.jsonl").read_text())["markers"] == 4
    other = covey(*command, "--resume", "--set=rounds=2", f"--set=token=k{MARKER}", status=2)
    assert "holds a different run: token has changed. Add --force" in other.stderr
    assert not leaks(first.stdout + first.stderr + other.stderr + text_in(covey.folder / "out"))


@pytest.mark.services
def test_a_tracker_is_given_masked_settings(tmp_path):
    from tensorboard.plugins.hparams import metadata

    params = {"api_key": MARKER, "db": {"url": f"ftp://me:x{MARKER}@host"}, "max_tokens": "plenty"}
    (tmp_path / "out").mkdir()
    with trackers.Trackers.of(tmp_path / "board", None).following_folder(tmp_path / "out", "app", params):
        (tmp_path / "out/metrics.jsonl").write_text('{"round": 1, "loss": 1}\n')
    sent = text_in(tmp_path / "board")
    assert (metadata.PLUGIN_NAME in sent, "plenty" in sent, "ftp://me:***@host" in sent) == (True, True, True)
    assert not leaks(sent)


@pytest.mark.services
def test_jobs_that_were_stored_with_their_secrets_are_masked_and_only_its_submitter_gets_an_out_url(cluster):
    cluster.kill(cluster.start_server().server)
    url = f"ftp://me:{MARKER}@127.0.0.1:1/out"
    custom = {"kind": "custom", "program": {"type": "container", "image": "i"}, "env": {"A": MARKER}, "out": url}
    federated = {"bundle": {"digest": "0" * 64}, "clients": 1, "settings": {"api_key": MARKER}}
    with closing(Database(f"sqlite:///{cluster.home / 'covey.db'}")) as db:
        for id, spec in (("aaaaa", custom), ("bbbbb", federated)):
            db.run_now(jobs.add, id, Submission(name="old", spec=spec), "somebody")
            as_released = tables.jobs.update().where(tables.jobs.c.id == id).values(spec=spec)
            db.run_now(lambda connection, update: connection.execute(update), as_released)
            db.run_now(jobs.end, id, "failed", f"{MARKER} was refused")
            (cluster.home / "jobs" / id / "run").mkdir(parents=True)
            (cluster.home / "jobs" / id / "log").write_text(f"with {MARKER}\n")
    (cluster.home / "jobs/bbbbb/log").write_text(f"with {MARKER} and a-default")
    (cluster.home / "jobs/bbbbb/run/report.html").write_text(page.report("", {"settings": [["token", "a-default"]]}))
    cluster.start_server()
    for id in ("aaaaa", "bbbbb"):
        seen = seen_by_a_viewer(cluster, id)
        assert ("*** was refused" in seen, "a-default" in seen, leaks(seen)) == (True, False, [])
    assert cluster.api("GET", "/v1/jobs/aaaaa/log?offset=7")["text"] == "*" * (len(MARKER) - 2) + "\n"
    assert [output["name"] for output in cluster.api("GET", "/v1/jobs/bbbbb/outputs")] == ["report.html"]

    own, other = cluster.token("submitter"), cluster.token("submitter")
    with pytest.raises(Rejected, match="with its secrets masked"):
        cluster.api("POST", "/v1/jobs", {"name": "long", "spec": custom | {"out": "ftp://me:p@host/".ljust(2000, "a")}})
    id = cluster.api("POST", "/v1/jobs", {"name": "new", "spec": custom}, own)["id"]
    assert cluster.api("POST", f"/v1/jobs/{id}/cancel")["state"] == "cancelled"
    wait_until(lambda: not (cluster.home / "jobs" / id / "secrets.json").exists())
    outs = [cluster.api("GET", f"/v1/jobs/{id}/pull", token=token)["out"] for token in (own, other)]
    assert outs == [url, url.replace(MARKER, "***")]
