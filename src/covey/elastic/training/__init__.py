"""The code that runs inside a worker, as part of the user's script.

Start with `state.py`, which scripts call, or `shards.py`, the work queue. `loop/` runs a script's loops, `data/`
decides which samples each rank gets, `saving/` when to save and what to restore, and `snapshot.py` has the format.
`sharding/` describes sharded tensors and optimisers, and `resharding/` saves and restores them.
"""
