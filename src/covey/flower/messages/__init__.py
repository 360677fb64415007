"""Flower's messages and records on their way through Covey.

Start with `queue.py`, which stands between the ServerApp and the dispatcher. `records.py` and `arrays.py` encode a
message's content, `numbering.py` finds its round, and `screening.py` refuses replies with NaN.
"""
