"""Whole training algorithms, each a subclass of `Strategy` that overrides a hook or two.

Start with `strategy.py`, which has the loop and its hooks, and `round.py`, through which they call the clients.
`fedavg.py` and `optimizers.py` are short examples, and `drift.py` has ones with a transform on the clients. To add one,
export it from `covey/federated/__init__.py`, and list any transform of its own in `transforms/chain.py`.
"""
