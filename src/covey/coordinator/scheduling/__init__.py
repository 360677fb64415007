"""Which job runs where, and what follows when a replica ends. Nothing here does I/O or reads a clock.

Start with `schedule.py`, which holds all jobs. `plan.py` decides who starts and `packing.py` where. `gang.py` has one
job's retries and its final state, and `elastic.py` what differs for an elastic job.
"""
