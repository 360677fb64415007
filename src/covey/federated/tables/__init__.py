"""Reading each site's table, and agreeing on its columns and classes. pandas is imported on first use.

Start at `tables.py`, which has the calls that an app makes. `reading.py` turns a file into a DataFrame, and `shares.py`
picks a client's rows. `survey.py` judges its columns at the site, `agreement.py` settles the schema from
what the sites say, and `units.py` compares their scales.
"""
