"""A replica's folders on a node, and keeping them in step with where the job's files are stored.

Start with `workspace.py` for the folders, and `mirror.py` for the copying.
"""
