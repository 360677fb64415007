"""A node: it dials out to the coordinator, takes work, and runs it in processes of its own.

Start with `agent.py`, the main loop. `tasks/` runs federated tasks, and `replicas/` the replicas of custom and elastic
jobs. `device/` is the loop of `covey node --device`, and `pilot.py` that of a node that an engine has started.
`owner.py` has what the machine's owner allows.
"""
