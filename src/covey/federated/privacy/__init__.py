"""Differential privacy for clients: bounded updates, noise from a secret key, and a ledger of what is spent."""
