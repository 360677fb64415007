"""Watches a ServerApp from outside, to save its model and metrics and to notice when it goes wrong.

Start with `rounds.py`, which turns replies into metrics for `metrics_file.py`. `model.py` saves the global model, which
`strategies.py` gets from Flower's strategies. `failures.py`, `waiting.py` and `unmasking.py` end a run that cannot
succeed, or would expose a client. `undefined.py` fills in a metric that is NaN at some clients.
"""
