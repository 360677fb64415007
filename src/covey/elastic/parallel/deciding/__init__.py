"""The decision, which needs no torch: `choosing.py` picks the best of what `costs.py` estimates from `facts.py`."""
