"""Central privacy over updates that can be searched for. Each round ends by waiting for a file in `gates`."""

import base64
import time
from pathlib import Path

import numpy as np

from covey import federated as fed

app = fed.App()
MARK = np.float64(0.0012345678901234)


def holders(*folders):
    """The files that hold a client's update, as it is or in base64."""
    run = MARK.tobytes() * 6
    forms = [run, *(base64.b64encode(run[skip:])[:48] for skip in range(3))]
    found = []
    for path in (path for folder in folders for path in folder.rglob("*")):
        try:
            data = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:
            continue
        if any(form in data for form in forms):
            found.append(path)
    return found


@app.task
def train(client, size):
    print(f"{client.name} was drawn")
    if client.index == 0:
        raise ValueError(f"{client.name} was drawn")
    while client.round == 3 and client.index == 1:  # so that the others' updates wait
        time.sleep(0.05)
    return fed.Result(np.full(size, MARK))


@app.server
def main(run, gates: str, secure: bool = False):
    privacy = fed.CentralDP(clip=1, noise_multiplier=1)
    for round in run.rounds(3):
        size = 200_000 if round == 2 else 50  # too large to travel inside a report, or not
        run.gather(train.bind(size), like=np.zeros(size), privacy=privacy, relative=False, secure=secure)
        Path(gates, f"reached-{round}").touch()
        while not Path(gates, f"open-{round}").exists():
            time.sleep(0.05)
