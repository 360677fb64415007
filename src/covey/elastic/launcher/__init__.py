"""The launcher, which starts, watches and restarts one node's workers. It needs no torch.

Start with `launcher.py`, which `alone.py` runs on one machine and `on_node.py` runs for a node. The launchers that
train together are a generation. The first of them decides for all (`leader.py`), and each carries that out on its own
node (`worker_manager.py`). `workers/` has the processes, `peers/` the connections, `storage/` the snapshots, and
`files/` what the script writes itself.
"""
