"""Bundles: the zip files in which a job's code travels.

`selection.py` chooses the files, and is the place to start. `bundle.py` packs them, and `signing.py` signs the result.
"""
