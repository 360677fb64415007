"""Finding the secrets in what a job is given, and masking them in what it shows.

Start with `secret_finder.py`. `redaction.py` does the masking.
"""
