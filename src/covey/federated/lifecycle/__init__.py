"""A run from start to end: loading the app, calling its server function, and what is left when it stops.

Start with `runner.py`. `identity.py` decides whether a resume is the same run, and `report.py` writes `report.html`.
"""
