"""Noticing what an app carries from round to round outside `run.state`, which a resume would lose.

`variables` finds what the code of a loop can carry, by `bytecode`, and `fingerprints` tells when one of those has
changed. From then on `guard` records each round, so that a resume can play the last one again without the clients.
That brings back a variable which each round overwrites. `verdict` says which of the others stand in the way, going by
what `scalars` and `loading` read in the app's source. `generators` saves the global random generators with each round.
"""
