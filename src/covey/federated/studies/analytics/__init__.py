"""Statistics over tables that never leave their clients.

Start at `queries.py`, which has the calls that an app makes. `summaries.py` adds up a table on its client, and
`totals.py` reads the sums of all clients. `suppression.py` is the rule for what rests on too few rows, and
`differencing.py` applies it to the difference between queries.
"""
