"""Drives whichever fleet it runs on through the Fleet seam, and writes what it sees to `seen.json`."""

import json
from dataclasses import replace

import numpy as np

from covey import federated as fed
from covey.core.errors import UsageError
from covey.federated.aggregate.spool import Spool
from covey.federated.fleet import Exchange, ExchangeTerms, Flight, Intake, StreamRound

app = fed.App()


@app.task
def count(client, failing=None):
    if client.index == failing:
        raise ValueError("as it was told")
    client.state["calls"] = client.state.get("calls", 0) + 1
    return fed.Result(np.array([client.index, client.state["calls"]]))


def exchange_of(run, size, *args):
    spool, position = Spool(run._sender.folder.journal.spools), run._next_position()
    terms = ExchangeTerms("count", position, size, None, None, False, None, spool.path, by_hand=True)
    return Exchange(terms, (args, {}), (), {}, 1, run._sender.commit_id)


def told(reply):
    return [reply.client, "failed" if reply.failure else reply.value.tolist()]


def draw(run, clients=None, fraction=None, min_clients=None):
    try:
        return run._fleet.draw(run._sender, run._position, clients, fraction, min_clients)
    except UsageError as error:
        return str(error)


def send(run, members, failing=None, keep_states=False):
    exchange = exchange_of(run, len(members), failing)
    exchange, deliveries = run._fleet.send(run._sender, exchange, members, Intake(invitees=members))
    replies = [reply for delivery in deliveries for reply in delivery.replies]
    if keep_states:
        run._commits.accept({reply.client: reply.version for reply in replies})
    return {"replies": sorted(map(told, replies)), "groups": exchange.groups}


def fly(run):
    caller, exchange = run._fleet.caller, exchange_of(run, 2)
    if caller is None:
        return None
    caller.launch([Flight(client, exchange, 0) for client in (0, 2)], exchange.commit_id)
    caller.recall([0])
    ended = []
    while not ended:
        ended = caller.poll([2], 0.1)
    landed = caller.land(replace(exchange, groups=[ended]))
    return [told(reply) for delivery in landed for reply in delivery.replies]


def stream(run, calls, saved):
    """Play one round of a stream, on a feed that is made from the last round's checkpoint, as after a crash."""
    feed, number = run._fleet.feed(run._sender, calls, saved), run._position.round
    calls[number] = exchange = exchange_of(run, 2)
    arrivals = list(feed.arrivals(StreamRound(number, exchange, Intake(), range(3), 3, 5)))
    needed, saved = feed.checkpoint()
    seen = {"arrivals": [[reply.client, reply.failure, call] for reply, call in arrivals], "needed": sorted(needed)}
    return feed, json.loads(json.dumps(saved)), seen | {"busy": sorted(feed.busy)}


@app.server
def main(run):
    fleet = run._fleet
    seen = {"names": list(fleet.names), "expected": fleet.expected, "now": [fleet.now]}
    seen["capabilities"] = {"is_remote": fleet.is_remote, "may_grow": fleet.may_grow, "calls": bool(fleet.caller)}
    seen["sampling"] = [fleet.sampling(*given).name for given in ((False, False), (True, False), (True, True))]
    seen["seats"] = [fleet.seats(10, Intake(over_selection=times)) for times in (1, 1.3)]
    seen["cohorts"] = [draw(run), draw(run, 2), draw(run, fraction=0.6), draw(run, [fleet.names[2], 0])]
    seen["refusals"] = [draw(run, 0), draw(run, 2, 0.5), draw(run, 2, min_clients=3), draw(run, ["nobody"])]
    for _ in run.rounds(1):
        seen["first"] = send(run, [0, 2], keep_states=True)
        seen["second"] = send(run, [0, 1, 2], failing=1)
        seen["third"] = send(run, [0])
        seen["flown"] = fly(run)
        fleet.erase_updates()
    calls, saved, seen["stream"] = {}, {}, []
    for round in run.rounds(2):
        feed, saved, played = stream(run, calls, saved)
        seen["stream"].append(played)
        if round == 2:
            feed.close()
    seen["now"].append(fleet.now)
    (run.out / "seen.json").write_text(json.dumps(seen))
