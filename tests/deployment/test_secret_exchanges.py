"""Under central privacy, a coordinator and its nodes keep no update, and tell a viewer of no client."""

import json
import re

import pytest

from covey.protocol.client.link import Link
from tests.federated import secret_app
from tests.federated.secret_app import holders
from tests.processes import wait_until


@pytest.mark.services
def test_no_update_outlasts_its_round_and_no_viewer_hears_who_was_asked(covey, cluster, gates):
    cluster.start_server().start_nodes(3, "--share-logs")
    folders = [cluster.home, *(covey.folder / name for name in cluster.nodes)]
    job = cluster.submit(secret_app.__file__, "--clients", 3, *gates.flags)
    for round in (1, 2):
        wait_until((gates.folder / f"reached-{round}").exists, 90)
        wait_until(lambda: not holders(*folders))
        (gates.folder / f"open-{round}").touch()

    wait_until(lambda: holders(cluster.home / "jobs" / job / "blobs"), 60)  # round 3 waits for one client
    viewer = cluster.token("viewer")
    with Link(cluster.url, viewer) as link, link.request("GET", "/metrics") as response:
        assert re.search(rb"covey_open_tasks 0\.0.*covey_reports_total 0\.0", response.read(), re.DOTALL)
    cluster.kill(cluster.server)
    cluster.start_server()("cancel", job)
    wait_until(lambda: not holders(*folders), 60)

    told = cluster.api("GET", f"/v1/jobs/{job}/log", token=viewer)["text"]
    assert "round 2/3" in told
    told += json.dumps(cluster.api("GET", f"/v1/jobs/{job}", token=viewer)["left_out"])
    assert not re.search(r"\bn\d\b|client \d|was drawn", told)
    assert "round 2: n0 raised ValueError" in (cluster.home / "jobs" / job / "run/journal/failures.log").read_text()

    # A node that is down when a secure job ends erases its update when it is back.
    (gates.folder / "reached-2").unlink()
    sites = covey.write("sites.toml", "[n0]\n[n1]\n[n2]\n")  # or those that reconnect late would be numbered last
    job = cluster.submit(secret_app.__file__, "--sites", sites, "--set", "secure=true", *gates.flags)
    wait_until((gates.folder / "reached-2").exists, 90)
    wait_until(lambda: [path for path in holders(covey.folder / "n2") if path.name == "vault-result"], 60)
    cluster.kill(cluster.nodes["n2"])
    draft = covey.folder / "n2/jobs" / job / "vault-result.draft"  # as if it had been killed while it wrote
    draft.write_bytes(secret_app.MARK.tobytes() * 6)
    cluster("cancel", job)
    cluster.start_node("n2")
    wait_until(lambda: not holders(covey.folder / "n2"), 60)
