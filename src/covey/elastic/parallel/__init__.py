"""`elastic.parallelize`: the fastest way to train a model that fits in the ranks' memory. Start at `plan.py`.

`measuring/` finds the facts, and tries a choice, on each rank alone. `deciding/` is a pure function from the facts to
a choice. `applying/` changes the model to suit it. `planning.py` joins the first two, and keeps the ranks in agreement.
"""
