"""Simulation: a fleet whose clients are all played by this machine.

Start with `simulate.py`. `clock.py` has the fleet, which leaves the tasks to an executor: `inline.py` in this process,
or `pool.py` in worker processes (`slot.py`, `worker.py`). Both run the batches of `batch.py`.
"""
