"""A Flower app with client state, which leaves its model and who took part in each round."""

import json
import time
from pathlib import Path

import numpy as np
from arithmetic import combine, train
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from trail import leave_strays, note

client, server = ClientApp(), ServerApp()


def only(record):
    return record.to_numpy_ndarrays()[0]


@client.train()
def answer(message, context):
    leave_strays(context.run_config["folder"])
    time.sleep(0.2)
    state = only(context.state["kept"]) if "kept" in context.state else None
    update, state = train(context.node_config["partition-id"], only(message.content["arrays"]), state)
    context.state["kept"] = ArrayRecord([state])
    return Message(RecordDict({"arrays": ArrayRecord([update])}), reply_to=message)


@server.main()
def main(grid, context):
    folder, nodes = context.run_config["folder"], list(grid.get_node_ids())
    note(folder, "server", "start", 0)
    leave_strays(folder)
    model, lines = np.zeros(context.run_config["size"], np.int64), []
    for round in range(1, context.run_config["rounds"] + 1):
        note(folder, "server", "step", round)
        content = RecordDict({"arrays": ArrayRecord([model]), "config": ConfigRecord({"server-round": round})})
        replies = grid.send_and_receive([Message(content, node, "train") for node in nodes])
        replies = {nodes.index(reply.metadata.src_node_id): reply for reply in replies}
        failures = {index: reply.error.reason for index, reply in replies.items() if reply.has_error()}
        clients = sorted(replies.keys() - failures.keys())
        model = combine(model, [only(replies[index].content["arrays"]) for index in clients])
        lines.append({"round": round, "clients": clients, "failures": failures})
    note(folder, "server", "done", len(lines))
    Path("result.json").write_text(json.dumps({"model": model.tolist(), "lines": lines}))
