"""A deployed app: its server process beside the coordinator, and a worker on each node or device.

Start with `server_process.py`, which runs the app on the fleet of `nodes.py` or of `devices.py`. `calls.py` encodes
what those send, and `reports.py` checks what comes back. `worker.py` runs the tasks.
"""
