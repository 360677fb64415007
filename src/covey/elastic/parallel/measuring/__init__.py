"""Measuring the model and the machine. The model runs on stand-ins for its weights, and with no collective."""
