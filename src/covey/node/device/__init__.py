"""`covey node --device`: check in, take a task or a retry window, and go away.

Start with `device.py`, the main loop. `device_pass.py` has the phases of one pass, and `diary.py` what lasts between
passes.
"""
