"""Runtimes, which are tested environments for jobs: their catalogue, builds, checks and promotion.

Start with `catalogue.py` for what a runtime is, `history.py` for the rules of promotion, and `choice.py` for
`--runtime`. `building/` and `checking/` make and test one. `execution/` runs any job's programs, in a runtime or not.
`probes/` and `guard/` hold scripts that run inside a job's environment.
"""
