"""The messages between the processes of an elastic job, as frozen dataclasses.

`node.py` has those between a node and its launcher, `peers.py` those between launchers, and `workers.py` those between
a launcher and the processes that it starts. `codec.py` turns them into bytes and back. None of them is stored.
"""
