"""The client side of the coordinator's HTTP API, for commands, nodes and server processes alike.

Start with `link.py`, which makes the requests.
"""
