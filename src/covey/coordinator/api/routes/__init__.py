"""The routes of the `/v1` API, in one file for each kind of caller or thing.

Users call `jobs.py`, which is the place to start, and `outputs.py`. Nodes call `node.py` and `replicas.py`, devices
`check_in.py`, and a federated job's server process `server_process.py`.
"""
