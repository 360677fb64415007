"""A simulation whose workers are spread over a Ray cluster.

Start with `executor.py`. `cluster.py` joins or starts the cluster, `worker.py` is the actor, and `client_files.py`
carries the clients' files to it and back.
"""
