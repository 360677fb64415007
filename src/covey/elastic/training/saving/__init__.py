"""Saving a script's state, and restoring it. Start with `saver.py` or `restoring.py`."""
