"""A ServerApp and a ClientApp for each of Flower's styles. Each server saves its final model as `model.npy`.

Client i adds (i + 1) * step to the model, and has i + 1 examples.
"""

import json
import os
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

SIZE = 10_000


def save(context, model):
    np.save(Path(context.run_config["out"], "model.npy"), model)


def share(context):
    return context.node_config["partition-id"] + 1


# The Message API, with a mod and with state: a client's step grows with each call that it has had.


def doubling(message, context, call_next):
    message.content["config"]["factor"] = 2
    return call_next(message, context)


message_client, message_server = ClientApp(), ServerApp()


@message_client.train(mods=[doubling])
def train(message, context):
    calls = context.state.setdefault("calls", MetricRecord({"n": 0}))
    calls["n"] += 1
    Path(__file__).with_name("beside.txt").write_text("from a client")
    (w,) = message.content["arrays"].to_numpy_ndarrays()
    w += share(context) * context.run_config["train.step"] * message.content["config"]["factor"] * calls["n"]
    metrics = MetricRecord({"num-examples": share(context), "share": share(context), "undefined": float("nan")})
    return Message(RecordDict({"arrays": ArrayRecord([w]), "metrics": metrics}), reply_to=message)


@message_client.evaluate()
def evaluate(message, context):
    metrics = MetricRecord({"num-examples": 1, "calls": context.state["calls"]["n"]})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@message_server.main()
def message_main(grid, context):
    def pause(round, arrays):
        if round == 2 and (hold := Path(context.run_config["hold"])).is_file():
            hold.write_text("reached")
            while hold.exists():
                time.sleep(0.01)

    start = ArrayRecord([np.zeros(SIZE, np.float32)])
    result = FedAvg().start(grid, start, num_rounds=context.run_config["num-rounds"], evaluate_fn=pause)
    save(context, result.arrays.to_numpy_ndarrays()[0])


# `server_fn` with NumPyClient. The first model comes from a client.


class Adder(NumPyClient):
    def __init__(self, context):
        self.share, self.step = share(context), context.run_config["train.step"]
        self.hold = Path(context.run_config["hold"])

    def get_parameters(self, config):
        return [np.zeros(SIZE, np.float32)]

    def fit(self, parameters, config):
        if self.share == 2 and self.hold.is_file():
            self.hold.write_text("reached")
            time.sleep(600)
        return [parameters[0] + self.share * self.step], self.share, {"share": self.share}

    def evaluate(self, parameters, config):
        return float(parameters[0][0]), 1, {}


def client_fn(context):
    return Adder(context).to_client()


def server_fn(context):
    strategy = older.FedAvg(evaluate_fn=lambda round, model, config: save(context, model[0]))
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=context.run_config["num-rounds"]))


numpy_client, numpy_server = ClientApp(client_fn=client_fn), ServerApp(server_fn=server_fn)


# Workflows, plain and with SecAgg+.


def with_workflow(make):
    app = ServerApp()

    @app.main()
    def main(grid, context):
        components = server_fn(context)
        make()(grid, LegacyContext(context, config=components.config, strategy=components.strategy))

    return app


workflow_client, workflow_server = numpy_client, with_workflow(DefaultWorkflow)
secagg_client = ClientApp(client_fn=client_fn, mods=[secaggplus_mod])
secagg_server = with_workflow(lambda: DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2, max_weight=10)))


# The grid itself: messages of their own for each node, errors, timeouts, and pushing and pulling.

grid_client, grid_server = ClientApp(), ServerApp()


@grid_client.query("act")
def act(message, context):
    order = message.content["order"]
    context.state["seen"] = ConfigRecord({"n": context.state.get("seen", {"n": 0})["n"] + 1})
    time.sleep(order.get("sleep", 0))
    if order.get("raise"):
        raise ValueError("a private message")
    found = {"w": float(message.content["own"].to_numpy_ndarrays()[0][0]), "random": np.random.random()}
    found |= {"seen": context.state["seen"]["n"], "telemetry": os.environ["FLWR_TELEMETRY_ENABLED"]}
    return Message(RecordDict({"found": ConfigRecord(found | context.node_config)}), reply_to=message)


@grid_server.main()
def grid_main(grid, context):
    nodes = sorted(grid.get_node_ids())

    def order(at, ttl=None, **what):
        content = RecordDict({"order": ConfigRecord(what), "own": ArrayRecord([np.full(SIZE, at + 10.0)])})
        return Message(content, nodes[at], "query.act", ttl=ttl)

    def read(replies):
        return [reply.error.code if reply.has_error() else dict(reply.content["found"]) for reply in replies]

    seen = {"own": read(grid.send_and_receive([order(0), order(1), order(0)]))}
    seen["faults"] = read(grid.send_and_receive([order(0, **{"raise": True}), order(1)]))
    seen["timeout"] = read(grid.send_and_receive([order(1), order(0, sleep=600)], timeout=2))
    ids, replies = list(grid.push_messages([order(0), order(1, ttl=0.5, sleep=600)])), []
    while len(replies) < 2:
        replies += grid.pull_messages(ids)
        time.sleep(0.01)
    seen["pulled"] = read(sorted(replies, key=lambda reply: ids.index(reply.metadata.reply_to_message_id)))
    Path(context.run_config["out"], "seen.json").write_text(json.dumps(seen))


# What a client and the server draw from NumPy's global generator, as Flower's differential privacy does.

noise_client, noise_server = ClientApp(), ServerApp()
never_closed = []


@noise_client.query()
def draw(message, context):
    if path := context.run_config.get("diary"):
        never_closed.append(Path(path).open("a"))  # noqa: SIM115
        never_closed[-1].write("drawn\n")
    return Message(RecordDict({"drawn": MetricRecord({"noise": np.random.normal()})}), reply_to=message)


@noise_server.main()
def noise_main(grid, context):
    (reply,) = grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()])
    save(context, [reply.content["drawn"]["noise"], np.random.normal()])
