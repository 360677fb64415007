"""A Flower app whose clients fail, and whose server logs their errors and fails too."""

from careless import at_a_site, log, long_error, note
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    settings, config = context.run_config, dict(context.node_config)
    raise at_a_site(settings["notes"], "flower", config["name"], config, settings["api-key"])


@server.main()
def main(grid, context):
    note(context.run_config["notes"], "flower-server", context.run_config)
    replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in grid.get_node_ids()])
    log([context.run_config, [reply.error.reason for reply in replies]])
    raise long_error(context.run_config["api-key"])
