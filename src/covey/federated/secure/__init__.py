"""Secure aggregation: the server learns the sum of the results, and nothing of any one of them.

Start with `server.py`, which drives the four stages that `client.py` answers. `encoding.py` turns results into
integers, `graph.py` says who shares keys with whom, and `keys.py` and `shamir.py` hold the cryptography.
"""
