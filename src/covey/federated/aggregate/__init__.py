"""Ways to combine the accepted results of one exchange.

Start with `sums.py` for `Mean` and `Sum`. `collect.py` keeps results apart, and `robust/` has medians and the like.
`layout.py` says which results fit together, and `differences.py` turns one into a vector.
"""
