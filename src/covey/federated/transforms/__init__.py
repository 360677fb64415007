"""Transforms, which change a result on its way from the task to the sum, and the checks that every result passes.

Start with `chain.py`, which has `Transform`. `compression.py` makes updates smaller, `validation.py` refuses malformed
results, and `called_client.py` has the client that transforms and tasks are given.
"""
