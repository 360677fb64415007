"""The Flower app's training, in integers, where a wrong bit anywhere changes all that follows."""

import numpy as np

_PRIME = 2**31 - 1


def train(client, model, state):
    """Return the update and the client's new state. `state` is None at first."""
    state = (np.arange(len(model)) + client + 1 if state is None else 48271 * state + model) % _PRIME
    return (16807 * model + state) % _PRIME, state


def combine(model, updates):
    return (model + sum(updates)) % _PRIME
