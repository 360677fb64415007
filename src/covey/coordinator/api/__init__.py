"""The coordinator's HTTP API.

Start with `application.py`. `gate.py` checks every request's token, and `routes/` has a file for each kind of caller.
"""
