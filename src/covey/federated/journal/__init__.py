"""What a run keeps: its commits, its state, and the files in its folder.

Start with `commits.py`, which decides when a round commits. `database.py` makes that durable in the tables of
`schema.py`, `state.py` holds `run.state`, and `run_folder.py` writes the files that users read. `data_files.py` and
`hidden_state/` notice what would make a resumed run differ from an unbroken one.
"""

from covey.federated.journal.database import Journal

__all__ = ["Journal"]
