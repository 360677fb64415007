"""How a device proves who it is: its own key, and its TPM. Start with `proof.py`."""
