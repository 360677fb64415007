"""The files that the coordinator keeps for jobs: uploads on their way in, outputs, and secrets.

Start with `archive.py` for outputs, or `inbox.py` for uploads.
"""
