"""An app with client state, whose clients send malformed updates when told to, and which can replay who took part."""

import json
import secrets
import time
import zlib

import numpy as np
from privacy import DELTA, NOISE
from trail import leave_strays, note

from covey.federated import App, CentralDP, Result

app = App()

FLAWS = {
    "nan": lambda w: Result({"w": np.where(np.arange(len(w)) == len(w) - 1, np.float32("nan"), w)}),
    "shape": lambda w: Result({"w": w[:3]}),
    "dtype": lambda w: Result({"w": w.astype(np.float64)}),
    "name": lambda w: Result({"w": w, "extra": w}),
    "weight": lambda w: Result({"w": w}, weight=-1),
}


@app.task
def survey(client, size):
    return Result({"w": client.rng.normal(size=size).astype(np.float32)})


@app.task
def train(client, model, folder, flaws, replayed):
    if replayed is not None and client.index not in replayed:
        raise RuntimeError("it took no part in this round")
    if folder:
        note(folder, client.name, "task", client.round)
        leave_strays(folder)
        time.sleep(0.2)
    noise = client.rng.normal(size=model["w"].shape).astype(np.float32)
    drift = client.state["drift"] = client.state.get("drift", 0) + noise
    w = 0.9 * model["w"] + drift
    if flaw := flaws.get(str(client.index)):
        return FLAWS[flaw](w)
    return Result({"w": w}, weight=1 + client.index, metrics={"chance": secrets.randbelow(1 << 16) / (1 << 16)})


@app.server
def main(run, rounds=1, size=10, needs_all=False, secure=False, private=False, folder="", flaws="{}", replay=""):
    """`flaws` is JSON, by round and client. `replay` is JSON too: each round's clients."""
    if folder:
        leave_strays(folder)
    privacy = (
        CentralDP(clip=1.0, noise_multiplier=NOISE, delta=DELTA, key=b"the same in a simulation") if private else None
    )
    # A gather before the loop is stored, and a resumed run reads it back.
    offset = 0 if private else run.gather(survey.bind(size), min_clients=len(run.clients), secure=secure).value["w"]
    state = run.state(model={"w": np.zeros(size, np.float32)})
    for round in run.rounds(rounds):
        if folder:
            note(folder, "server", "step", round)
        flawed = json.loads(flaws).get(str(round), {})
        call = train.bind(state.model, folder, flawed, json.loads(replay)[round - 1] if replay else None)
        minimum = len(run.clients) - len(flawed) if needs_all else 1 + secure
        mean = run.gather(call, like=state.model, min_clients=minimum, secure=secure, privacy=privacy)
        state.model = {"w": mean.value["w"] + offset}
        run.log(clients=mean.clients, failures=mean.failures)
        if folder:  # by which it shows whether the clients were asked anew, or other noise was drawn
            note(folder, "server", "result", round, f"{zlib.crc32(mean.value['w'])} {mean.metrics.get('chance')}")
    if folder:
        note(folder, "server", "done", rounds)
    return state.model
