"""Secure aggregation: the server learns the sum of the results, and nothing of any one of them."""
