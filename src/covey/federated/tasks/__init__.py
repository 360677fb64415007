"""Running a task as one client, in a simulation's worker or a node's.

Start with `runner.py`. `seeding.py` and `secret_seeding.py` set the global generators before each call, and
`carryover/` stops a task that keeps state in its process.
"""
