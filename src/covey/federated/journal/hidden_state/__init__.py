"""Notices what an app carries from round to round outside `run.state`, which a resume would lose.

Start with `guard.py`. `variables.py` finds the variables that a loop can carry, from its `bytecode.py`, and `watch.py`
compares their `fingerprints.py` after each round. Once one has changed, `recording.py` keeps each round, so that a
resume can replay the last one without the clients. That brings back a variable which each round overwrites.
`verdict.py` says which of the others forbid a resume, going by what `scalars.py` and `loading.py` read in the app's
source. `generators.py` saves the global random generators with each round.
"""
