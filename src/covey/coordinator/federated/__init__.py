"""The coordinator's part in federated jobs: their server processes, and the exchanges that are open.

Start with `server_processes.py`.
"""
