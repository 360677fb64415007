"""The records that go with a job's files: its arguments and data, and the checksums behind an `out` URL.

Start with `parameter_record.py`, which decides whether a job may be resumed.
"""
