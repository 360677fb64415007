"""A user's trainer, for a framework that Covey has none for. It keeps the tests' images small."""

import os
import time
from multiprocessing.connection import Client, Listener

import numpy as np


def train(x, y, folder, gpu):
    assert not gpu, "NumPy finds no GPU"
    w, losses = np.zeros(x.shape[1]), []
    for _ in range(20):
        error = x @ w - y
        losses.append(np.mean(error**2))
        w -= float(os.environ.get("RATE", 0.3)) * x.T @ error / len(x)
    np.save(folder / "w.npy", w)
    return losses, x @ w, x @ np.load(folder / "w.npy")


def all_reduce(share, gpu):
    address, peer = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), None
    while not peer:
        try:
            peer = Client(address) if int(os.environ["RANK"]) else Listener(address).accept()
        except ConnectionRefusedError:
            time.sleep(0.05)

    def add_up():
        if int(os.environ["RANK"]):
            peer.send_bytes(share)
            total = np.frombuffer(peer.recv_bytes(), np.float32)
        else:
            total = share + np.frombuffer(peer.recv_bytes(), np.float32) * int(os.environ.get("GAIN", 1))
            peer.send_bytes(total)
        return lambda: total

    return "sockets", add_up
