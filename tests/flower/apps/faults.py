"""Apps in which things go wrong. Each good client adds 1 to the model, so a round does too.

The clients whose indices are in `bad` do what `fault` says when they train. The server does what `event` says once
it has the model of round 2.
"""

import os
import signal
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg


def step(context, w):
    is_bad = str(context.node_config["partition-id"]) in context.run_config["bad"]
    fault = context.run_config["fault"] if is_bad else None
    if fault == "raise":
        raise FileNotFoundError("train.csv")
    return w + (np.nan if fault == "nan" else 1)


def precision(context):
    return {0: 0.25, 1: np.nan}.get(context.node_config["partition-id"], 0.75)


def score(context, round, w):
    event, mark = context.run_config["event"], Path(context.run_config["mark"])
    with Path("metrics.jsonl").open("a") as own:
        own.write(f"round {round}\n")
    if round == 2 and event and not mark.exists():
        Path("best.txt").write_text("from round 2")
        mark.touch()
        if event == "raise":
            raise ZeroDivisionError
        if event == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    return {"level": float(w[0])}


# The Message API. The client has no function for evaluation, which FedAvg asks for all the same.

message_client, message_server = ClientApp(), ServerApp()


@message_client.train()
def train(message, context):
    if context.run_config["fault"] == "hang once" and message.content["config"]["server-round"] == 1:
        Path(__file__).with_name(f"trained-{context.node_id}.txt").write_text("before the hang")
        time.sleep(600 * (context.node_config["partition-id"] == 0))
    arrays = ArrayRecord({"w": Array(step(context, message.content["arrays"]["w"].numpy()))})
    metrics = MetricRecord({"num-examples": 1, "run": context.run_id % 2**40, "precision": precision(context)})
    with Path(__file__).with_name(f"trained-{context.node_id}.txt").open("a") as beside:
        beside.write(".")
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def zeros():
    return ArrayRecord({"w": Array(np.zeros(3))})


@message_server.main()
def message_main(grid, context):
    def evaluate(round, arrays):
        return MetricRecord(score(context, round, arrays["w"].numpy()) | {"run": grid.run.run_id % 2**40})

    settings = context.run_config
    Path(__file__).with_name("beside.txt").write_text("beside the code")
    strategy = FedAvg(min_available_nodes=settings["available"])
    result = strategy.start(grid, zeros(), num_rounds=3, timeout=settings["timeout"], evaluate_fn=evaluate)
    Path("precision.txt").write_text(f"{result.train_metrics_clientapp[3]['precision']:.2f}")
    Path("best.txt").write_text("from the end")


private_client, private_server = message_client, ServerApp()


@private_server.main()
def private_main(grid, context):
    def evaluate(round, arrays):
        np.save("released.npy", arrays["w"].numpy())
        score(context, round, [0])

    strategy = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 10.0, num_sampled_clients=3)
    strategy.start(grid, zeros(), num_rounds=3, evaluate_fn=evaluate)


# A loop of the app's own, which saves nothing. Its rounds count from 0 with `numbered`, and otherwise have no number.

own_client, own_server = message_client, ServerApp()


@own_server.main()
def own_main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["available"]:
        time.sleep(0.1)
    arrays = zeros()
    with Path("log.txt").open("w") as log:
        for round in range(context.run_config["rounds"]):
            group = str(round) if context.run_config["numbered"] else ""
            content = RecordDict({"arrays": arrays, "config": ConfigRecord()})
            replies = grid.send_and_receive([Message(content, node, "train", group_id=group) for node in nodes])
            arrays = next((reply.content["arrays"] for reply in replies if reply.has_content()), arrays)
            log.write(f"{round}\n")
            score(context, round, [0])


# The older API, with its own server and with SecAgg+.


class Stepper(NumPyClient):
    def __init__(self, context):
        self.context = context

    def fit(self, parameters, config):
        is_empty = self.context.run_config["fault"] == "empty" and self.context.node_config["partition-id"] > 0
        return [step(self.context, parameters[0])], int(not is_empty), {}

    def evaluate(self, parameters, config):
        if self.context.run_config["fault"] == "evaluate":
            raise FileNotFoundError("test.csv")
        return 0.5, 1, {"precision": precision(self.context)}


def client_fn(context):
    return Stepper(context).to_client()


def write_precision(results):
    Path("precision.txt").write_text(f"{np.mean([metrics['precision'] for _, metrics in results]):.2f}")
    return {}


def server_fn(context):
    strategy = getattr(older, context.run_config["strategy"])(
        min_available_clients=context.run_config["available"],
        min_fit_clients=context.run_config["cohort"],
        evaluate_metrics_aggregation_fn=write_precision,
        initial_parameters=ndarrays_to_parameters([np.zeros(3)]),
        evaluate_fn=lambda round, model, config: (0.25, score(context, round, model[0])),
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=3))


older_client, older_server = ClientApp(client_fn=client_fn), ServerApp(server_fn=server_fn)
secagg_client, secagg_server = ClientApp(client_fn=client_fn, mods=[secaggplus_mod]), ServerApp()


@secagg_server.main()
def secagg_main(grid, context):
    components = server_fn(context)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2, max_weight=10))
    workflow(grid, LegacyContext(context, config=components.config, strategy=components.strategy))
