"""An app with a strategy, a transform and a compression of its own."""

from dataclasses import dataclass, replace

import numpy as np

from covey.federated import App, Compression, Result, Strategy, Transform, apply_update, get_update

app = App()
SIZE = 6000  # too large to travel inside a message


@app.task
def train(client, model):
    return Result({"w": model["w"] + 0.5 * (client.rng.normal(1, 0.1, SIZE) - model["w"]), "n": model["n"] + 1})


@app.transform
@dataclass(frozen=True)
class Doubled(Transform):
    """Doubles the update on the client, and halves it on the server. Both write in place to the result."""

    factor: np.ndarray

    def perform(self, inner, client, context):
        result = context.checked(inner())
        result.value["w"] += self.factor * (result.value["w"] - context.model["w"])
        client.memory["calls"] = client.memory.get("calls", 0) + 1
        return replace(result, metrics={"calls": client.memory["calls"]})

    def receive(self, result, context):
        result.value["w"] -= (result.value["w"] - context.model["w"]) / 2
        return result


@app.transform
@dataclass(frozen=True)
class RandomHalf(Compression):
    def pack(self, update, rng, memory):
        update += memory.get("rest", 0)
        places = rng.permutation(len(update))[: len(update) // 2]
        packed = {"places": places, "values": update[places]}
        update[places] = 0
        memory["rest"] = update / 2
        return packed

    def packed_like(self, size):
        return {"places": np.empty(size // 2, np.int64), "values": np.empty(size // 2)}

    def unpack(self, packed, size):
        update = np.zeros(size)
        packed["values"] *= 1
        update[packed["places"]] = packed["values"]
        return update


class Momentum(Strategy):
    def initial_state(self, model):
        return {"velocity": np.zeros(SIZE)}

    def train(self, round, state):
        trained = round.gather(Doubled(np.ones(1)))
        state.velocity = 0.2 * state.velocity + get_update(state.model, trained.value)
        state.model = apply_update(state.model, state.velocity, trained.value)
        return trained.metrics


@app.server
def main(run, rounds: int = 20):
    return Momentum().fit(run, train, {"w": np.zeros(SIZE), "n": np.array(0)}, rounds=rounds, compress=RandomHalf())
