"""Placing work on Ray, Slurm and Kubernetes.

Start with `engine.py`, the interface that `slurm.py` and `kubernetes/` implement for custom and elastic jobs.
`settings.py` opens one by name. `ray/` is apart: it runs the clients of a federated simulation.
"""
