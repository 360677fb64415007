"""Changing a model in place to suit a choice. Start at `distributing.py`."""
