"""Keeping things on disk, so that they survive a crash and damage is noticed.

Start with `files.py`. `blobs.py` has files that are named by their content.
"""
