"""Differential privacy for clients: bounded updates, noise from a secret key, and a ledger of what is spent.

Start with `exchange.py`. `transforms.py` clips and perturbs one result, `frozen.py` says which arrays get no noise,
`ledger.py` records the charges, and `accounting.py` turns them into epsilon.
"""
