"""The implementations of `Fleet`. `local/` simulates clients, and `remote/` reaches nodes and devices.

Start with `direct.py`, the base of the fleets that can call their clients. `flights.py` feeds their streams.
"""
