"""Strategies, privacy, secure aggregation and streams on real nodes."""

import base64
import json
import re
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pytest
from safetensors.numpy import load

from covey.core.values import codec, nested
from tests.cluster import SHORT_TIMEOUTS, outputs
from tests.deployment import gated_app
from tests.federated import composed_app
from tests.processes import wait_until

APP = gated_app.__file__


def lines(metrics):
    return [json.loads(line) for line in metrics.splitlines()]


@pytest.mark.services
def test_nodes_give_the_bytes_of_a_simulation_under_every_transform(covey, cluster):
    cluster.start_server().start_nodes(4, "--config", "privacy_key=k")
    covey.write("sites.toml", 'privacy_key = "k"\n[n0]\n[n1]\n[n2]\n[n3]\n')
    flags = ("--sites", "sites.toml", "--set", "concurrency=4", "--set", "size=4")
    cluster("run", composed_app.__file__, *flags, "--out", "deployed")
    covey("run", composed_app.__file__, *flags, "--out", "simulated", "--workers", 0)
    assert outputs(covey.folder / "deployed") == outputs(covey.folder / "simulated")
    assert not list((covey.folder / "deployed").rglob("*.key"))
    model = load((covey.folder / "deployed/model.safetensors").read_bytes())
    assert (model["half"].dtype, model["running_var"].min() > 0) == (np.float16, True)
    np.testing.assert_allclose(model["fixed"], 1, atol=1e-4)


def arrays_stored_in(folder):
    """Every array in a file, or in base64 inside one."""
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        data = path.read_bytes()
        texts = re.findall(rb"Q09WRVkA[A-Za-z0-9+/]+=*", data)
        for encoded in [data, *(base64.b64decode(text[: len(text) // 4 * 4]) for text in texts)]:
            with suppress(codec.Undecodable):
                yield from (leaf for _, leaf in nested.leaves(codec.decode(encoded)) if isinstance(leaf, np.ndarray))


@pytest.mark.parametrize("how", ["secure", "plain"])
@pytest.mark.services
def test_what_the_coordinator_stores_in_a_secure_round_holds_no_plain_update(covey, cluster, gates, how):
    """The plain round shows that this search does find an update that is there."""
    cluster.start_server().start_nodes(4)
    gates.hold("server", 1)
    id = cluster.submit(APP, "--clients", 4, "--set", f"how={how}", "--set", f"pause={gates.folder}")
    gates.reached("server", 1)

    stored = [array.ravel()[:20_000].astype(float) for array in arrays_stored_in(cluster.home) if array.size >= 20_000]
    stored = [array for array in stored if array.any()]
    everything = b"".join(path.read_bytes() for path in cluster.home.rglob("*") if path.is_file())
    updates = [gated_app.update(index) for index in range(4)]
    # An update correlates by 1 with itself at any scale, and by 1/2 with the sum of four.
    likeness = [max(abs(np.corrcoef(update, array)[0, 1]) for array in stored) for update in updates]
    assert len(stored) >= 4
    assert likeness == pytest.approx([0.5 if how == "secure" else 1] * 4, abs=0.03)
    assert [update[:8].tobytes() in everything for update in updates] == [how == "plain"] * 4
    gates.open()
    np.testing.assert_allclose(load(cluster.finish(id)[0])["w"], np.mean(updates, 0), atol=1e-6)


@pytest.mark.services
def test_a_secure_round_outlasts_a_kill_of_a_node_and_of_the_coordinator_at_every_stage(covey, cluster, gates):
    flags = ("--config", f"gates={gates.folder}")
    cluster.start_server().start_nodes(4, *flags)
    stages = ["Advertise", "Share", "Mask", "Reveal"]
    for stage in stages:
        gates.hold(stage, 0)
    id = cluster.submit(APP, "--clients", 4, "--set", "rounds=2")
    for stage in stages:
        gates.reached(stage, 0)
        cluster.kill(cluster.nodes["n0"])
        cluster.kill(cluster.server)
        (gates.folder / f"hold-{stage}-0").unlink()
        cluster.start_server().start_node("n0", *flags)
    covey("run", APP, "--clients", 4, "--set", "rounds=2", "--out", "simulated", "--workers", 0)
    assert cluster.finish(id) == outputs(covey.folder / "simulated")


@pytest.mark.services
def test_a_secure_round_is_cancelled_and_resumed_at_every_stage(covey, cluster, gates):
    cluster.start_server().start_nodes(4, "--config", f"gates={gates.folder}")
    flags, stages = ("--clients", 4, "--set", "rounds=2"), ["Advertise", "Share", "Mask", "Reveal"]
    cluster("run", APP, "--clients", 4, "--out", "out")
    for stage in stages:
        tries = gates.tries(stage, 0)
        gates.hold(stage, 0)
        id = cluster.submit(APP, *flags, "--resume")
        gates.reached(stage, 0, tries + 1)
        cluster("cancel", id)
        gates.open()
    cluster("run", APP, *flags, "--out", "out", "--resume")
    covey("run", APP, *flags, "--out", "simulated", "--workers", 0)
    assert outputs(covey.folder / "out") == outputs(covey.folder / "simulated")


@pytest.mark.services
def test_a_cancelled_stream_is_resumed_with_each_clients_state(cluster, gates):
    cluster.start_server().start_nodes(3, "--config", f"gates={gates.folder}")
    gates.hold("server", 6)
    flags = ("--clients", 3, "--set", "how=stream", "--set", "rounds=20", "--set", f"pause={gates.folder}")
    id = cluster.submit(APP, *flags)
    gates.reached("server", 6)
    cluster("cancel", id)
    gates.open()
    model, metrics = cluster.finish(cluster.submit(APP, *flags, "--resume"))
    *rounds, last = lines(metrics)
    arrivals = [line["arrivals"][0] for line in rounds]
    expected = sum(gated_app.update(client) / np.sqrt(1 + age) for client, age in arrivals)
    np.testing.assert_allclose(load(model)["w"], expected, atol=1e-4)
    assert last["calls"] == [sum(client == index for client, _ in arrivals) for index in range(3)]
    assert (len(rounds), any(line["failures"] for line in rounds)) == (20, False)


@pytest.mark.services
def test_a_restarted_node_will_not_reveal_the_other_kind_of_share(cluster, gates):
    flags = ("--config", f"gates={gates.folder}")
    cluster.start_server().start_nodes(4, *flags)
    gates.hold("Reveal", 0)
    id = cluster.submit(APP, "--clients", 4)
    gates.reached("Reveal", 0)
    cluster.kill(cluster.nodes["n0"])
    (gates.folder / "lie-0").touch()
    gates.open()
    cluster.start_node("n0", *flags)
    assert lines(cluster.finish(id)[1])[0]["clients"] == [0, 1, 2, 3]
    assert "has revealed on other terms already" in cluster.log("n0")


@pytest.mark.services
def test_a_node_that_is_lost_after_sharing_its_keys_is_recovered_from(cluster, gates):
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_nodes(4, "--config", f"gates={gates.folder}")
    gates.hold("Mask", 3)
    id = cluster.submit(APP, "--clients", 4, "--set", "min_clients=3")
    gates.reached("Mask", 3)
    cluster.kill(cluster.nodes["n3"])
    model, metrics = cluster.finish(id)
    assert "fell silent" in lines(metrics)[0]["failures"]["3"]
    np.testing.assert_allclose(load(model)["w"], np.mean([gated_app.update(i) for i in range(3)], 0), atol=1e-6)


@pytest.mark.services
def test_a_stream_leaves_a_slow_node_behind_and_keeps_its_order_through_a_crash(cluster, gates):
    cluster.start_server().start_nodes(3, "--config", f"gates={gates.folder}")
    gates.hold(1, 2)
    gates.hold("server", 6)
    flags = ("--set", "how=stream", "--set", "rounds=30", "--set", f"pause={gates.folder}")
    id = cluster.submit(APP, "--clients", 3, *flags)
    gates.reached("server", 6)  # five rounds have committed while node 2 was at its first task
    gates.reached(1, 2)
    cluster.kill(cluster.server)
    (gates.folder / "hold-1-2").unlink()
    cluster.start_server()
    with closing(sqlite3.connect(cluster.covey.folder / "coordinator/covey.db")) as db:
        # The other rounds may take less time than node 2 waits before it tries again.
        wait_until(lambda: db.execute("SELECT 1 FROM tasks WHERE client = 2 AND report IS NOT NULL").fetchall(), 60)
    gates.open()
    model, metrics = cluster.finish(id)

    *rounds, last = lines(metrics)
    arrivals = [line["arrivals"][0] for line in rounds]
    assert 2 not in [client for client, _ in arrivals[:6]]
    assert next(age for client, age in arrivals if client == 2) >= 6
    assert gates.tries(1, 2) == 1
    expected = sum(gated_app.update(client) / np.sqrt(1 + age) for client, age in arrivals)
    np.testing.assert_allclose(load(model)["w"], expected, atol=1e-4)
    # Each client's state has counted exactly the results that were accepted.
    assert last["calls"] == [sum(client == index for client, _ in arrivals) for index in range(3)]
    assert not any(line["failures"] for line in rounds)


@pytest.mark.services
def test_a_stream_goes_on_without_a_lost_node(cluster, gates):
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_nodes(2, "--config", f"gates={gates.folder}")
    app = cluster.covey.write(
        "app.py",
        """
        import numpy as np
        from covey.federated import App, FedBuff, Result
        from pathlib import Path
        import time
        app = App()

        @app.task
        def train(client, model):
            Path(client.config["gates"], f"began-{client.round}-{client.index}").write_text(".")
            time.sleep(600 * client.index)
            return Result({"w": model["w"] + 1})

        @app.server
        def main(run):
            return FedBuff().fit(run, train, {"w": np.zeros(1)}, rounds=3, min_clients=1)
        """,
    )
    id = cluster.submit(app, "--clients", 2)
    gates.reached(1, 1)
    cluster.kill(cluster.nodes["n1"])
    assert load(cluster.finish(id)[0])["w"] == 3
    assert "client 1 (n1) fell silent" in cluster.job_log(id)
