"""Running federated tasks on a node or a device, in workers that see only a local API.

Start with `service.py`, which puts the parts together. `job_runner.py` follows one task from its input to its result.
"""
