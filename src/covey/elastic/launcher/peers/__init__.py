"""The connections between the launchers of one job. Start with `connection.py`."""
