"""Saving each rank's shards as a part of a snapshot, and restoring them under any sharding.

`parts.py` has the format. `placing.py` decides how each saved tensor is sharded now, and `reader.py` fills it.
`row_area.py` and `row_reader.py` do the same for keyed rows.
"""
