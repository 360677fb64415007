"""Reads each site's table, and has the sites agree on its columns and classes. pandas is imported on first use.

Start with `tables.py`, which has the calls that an app makes. `files/` turns a file into a DataFrame, and `shares.py`
picks a client's rows. `survey.py` classifies its columns at the site, `agreement.py` settles the schema from what the
sites say, and `units.py` compares their scales. `rare_classes.py` keeps rare classes' names at their sites.
"""
