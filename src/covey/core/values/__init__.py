"""Values, which are all that travels between a server and its clients: arrays, bytes and JSON, nested.

Start with `nested.py` for what counts as one, and `codec.py` for its bytes.
"""
