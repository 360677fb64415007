"""An elastic job with no framework: each rank works out a share of a gradient, and the first adds them up."""

import json
import os
import sys
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address, saved = (
    (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])),
    Path(os.environ["AIP_CHECKPOINT_DIR"], "w"),
)
x = np.random.default_rng(0).normal(size=(60, 3))[rank::world]


def gradient(w):
    return x.T @ (x @ w - x @ [1.0, -2.0, 3.0]) / 60


def lead():
    """It is done only once the job has had the sizes that the argument lists, one after another."""
    state = json.loads(saved.read_text()) if saved.exists() else {"w": [0, 0, 0], "worlds": [], "steps": 0}
    listener = Listener(("", address[1]))
    peers, w = [listener.accept() for _ in range(world - 1)], np.array(state["w"], float)
    state["worlds"] += [world] * (state["worlds"][-1:] != [world])
    for step in range(10_000):
        for peer in peers:
            peer.send(w)
        w -= 0.2 * (gradient(w) + sum(peer.recv() for peer in peers))
        state |= {"w": w.tolist(), "steps": state["steps"] + 1}
        saved.with_suffix(".tmp").write_text(json.dumps(state))
        saved.with_suffix(".tmp").replace(saved)
        if step > 30:  # it is only waiting for the job's next size
            time.sleep(0.05)
        elif step == 30:
            print(f"trained with {state['worlds']}")
            if "".join(map(str, state["worlds"])).endswith(sys.argv[1]):
                break
    Path(os.environ["AIP_MODEL_DIR"], "model.json").write_text(json.dumps(state))
    for peer in peers:
        peer.send(None)


def follow():
    while True:
        try:
            leader = Client(address)
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
    while (w := leader.recv()) is not None:
        leader.send(gradient(w))


follow() if rank else lead()
