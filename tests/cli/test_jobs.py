import json
import signal

import pytest

from tests.cli.constants import with_constants
from tests.deployment import faulty_app
from tests.processes import wait_until

pytestmark = pytest.mark.xdist_group("cli-jobs")  # so that the cluster is started once

APP = faulty_app.__file__


@pytest.fixture(scope="module")
def cluster(lasting_cluster):
    return lasting_cluster.start_nodes(1)


def test_a_job_from_submission_to_its_outputs(cluster):
    submitter = {**cluster.env, "COVEY_TOKEN": cluster("token", "create", "--role", "submitter", "--name", "ci").stdout}
    id = cluster("run", APP, "--clients", 1, "--detach", env=submitter).stdout.removesuffix("\n")
    assert cluster("logs", id, "-f").stdout.startswith("round 1/3  calls=1\nround 2/3")
    assert cluster("wait", id).stdout == "succeeded\n"
    shown = cluster.json("show", id)
    assert (shown["id"], shown["state"], shown["reason"], shown["nodes"]) == (id, "succeeded", None, ["n0"])
    assert f"{id}  faulty_app  federated  succeeded" in cluster("jobs").stdout
    events = cluster.json("events", id)
    assert [event["type"] for event in events] == ["submitted", "starting", "running", "succeeded"]
    assert events[0]["actor"].startswith("ci (")
    assert "node_joined" in cluster("events").stdout
    assert cluster("cancel", id).stdout == "succeeded\n"

    for _ in range(2):
        names = ("metrics.jsonl", "model.safetensors", "report.html", "timeline.jsonl")
        assert cluster("pull", id, "--out", "pulled").stdout.split() == [f"pulled/{name}" for name in names]
    assert "holds another run" in cluster("run", APP, "--clients", 1, "--out", "pulled", status=2).stderr

    token = next(token for token in cluster.json("token", "list") if token["name"] == "ci")
    cluster("token", "revoke", token["id"])
    assert "has been revoked" in cluster("jobs", env=submitter, status=2).stderr


def test_runs_at_once_get_folders_of_their_own_with_the_files_that_the_server_wrote(cluster):
    server = "lambda run, n=0: print(n, file=open('a 100%.txt', 'w'))"
    cluster.covey.write("notes/app.py", f"from covey.federated import App\napp = App()\napp.server({server})")
    start = cluster.covey.start
    runs = [start("run", "notes", "--clients", 1, "--set", f"n={n}", env=cluster.env) for n in (1, 2)]
    outs = [(cluster.covey.folder / process.communicate()[0].strip()).parent for process in runs]
    assert [(out / "a 100%.txt").read_text() for out in outs] == ["1\n", "2\n"]
    id = (outs[0] / ".covey-job").read_text()
    assert cluster.api("GET", f"/v1/jobs/{id}/log?offset={10**15}")["text"] == ""


def test_a_waiting_job_says_why_and_outlasts_ctrl_c(cluster):
    process = cluster.covey.start("run", APP, "--clients", 3, env=cluster.env)
    said = [process.stderr.readline() for _ in range(3)]
    assert said[2] == "waiting for 3 nodes, of which 1 are here\n"
    process.send_signal(signal.SIGINT)
    assert "goes on" in process.communicate()[1]
    id = said[1].split()[1]
    assert "queued" in cluster("show", id).stdout
    assert json.loads(cluster("cancel", id, "--json").stdout)["state"] == "cancelled"
    cluster("wait", id, status=1)


def test_a_failed_job_gives_its_reason_and_the_users_traceback(cluster):
    assert "failed: unknown setting 'round'" in cluster("run", APP, "--clients", 1, "--set", "round=1", status=1).stderr
    stderr = cluster("run", APP, "--clients", 1, "--set", "size=-1", status=1).stderr
    assert "np.zeros(size" in stderr
    assert "failed: the server function raised ValueError: negative dimensions" in stderr
    wait_until(lambda: not list(cluster.home.glob("jobs/*/app")))


@pytest.mark.parametrize(
    ("args", "env", "status", "message"),
    [
        (["show", "0123456789"], {}, 2, "there is no job 0123456789"),
        (["show", "../tokens"], {}, 2, "is not an id"),
        (["jobs"], {"COVEY_SERVER": ""}, 2, "name a coordinator"),
        (["jobs"], {"COVEY_TOKEN": ""}, 2, "put a token in COVEY_TOKEN"),
        (["jobs"], {"COVEY_TOKEN": "a\nb"}, 2, "not a token"),
        (["jobs"], {"COVEY_SERVER": "ftp://localhost"}, 2, "is not a coordinator's address"),
        (["jobs"], {"COVEY_SERVER": "https://localhost:PORT"}, 1, "the other of http and https"),
        (["run", APP, "--clients", 1, "--force"], {}, 2, "--force goes with --resume"),
        (["run", APP, "--clients", 1, "--seed", -1], {}, 2, "spec.seed: it should be greater than or equal to 0"),
        (["run", APP, "--clients", 1, "--detach"], {"COVEY_SERVER": ""}, 2, "need a coordinator"),
        (["node", "--dir", "admins"], {}, 2, "cannot join: this needs the role node"),
        (["node", "--dir", "n0"], {}, 2, "in use by another node"),
        (["server", "--dir", "coordinator", "--port", 0], {}, 2, "in use by another coordinator"),
        (["server", "--dir", "other", "--port", "PORT"], {}, 2, "Address already in use"),
        (["server", "--dir", "other", "--port", 0, "--database", "mysql://"], {}, 2, "--database takes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_explained(cluster, args, env, status, message):
    def filled(text):
        return str(text).replace("PORT", str(cluster.port))

    env = cluster.env | {name: filled(value) for name, value in env.items()}
    prefix = with_constants({"core.storage.files._LOCK_WAIT_SECONDS": 0.1}) if "in use by" in message else ()
    assert message in cluster(*map(filled, args), env=env, prefix=prefix, status=status).stderr


def test_the_coordinator_says_where_its_dashboard_is(lasting_cluster):
    wait_until(lambda: f"the dashboard is at {lasting_cluster.url}/\n" in lasting_cluster.log("server"))
