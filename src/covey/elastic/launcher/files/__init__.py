"""Keeping the files that a script writes the same on all of its nodes, as a shared file system would.

Files are shared before each start of the workers, and at each of their barriers. Start with `sharing.py`, a member's
part, which keeps an `index.py` of its folders. The leader's part is `planning.py`.

With one command on each node the folders are the user's own. There, only what the workers note in a `journal.py` is
shared (`written_index.py`), and `reads.py` refuses a checkpoint that not all nodes have.
"""
