"""Keeping as many pilots on each engine as its jobs need.

A pilot is a node that is started for one job, inside a claim: a Slurm job or a pod. Start with `reconcile.py`, which
decides what to start and cancel. `provisioner.py` carries that out.
"""
