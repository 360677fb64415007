"""Studies on the tables that sites hold.

Start with `tables/`, which reads each site's file and has the sites agree on a schema. `analytics/` computes statistics
over all sites' rows, and withholds those that rest on too few.
"""
