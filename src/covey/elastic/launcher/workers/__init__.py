"""Starting and ending the workers of one node.

Start with `group.py`. Workers are forked from a warm parent (`warm.py`), which `fork_server.py` keeps alive.
"""
