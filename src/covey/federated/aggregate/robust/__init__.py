"""Aggregates that a minority of clients cannot steer. They read the updates from disk, a block at a time.

Start with `rules.py`, which has the median, the trimmed mean, Krum and Bulyan.
"""
