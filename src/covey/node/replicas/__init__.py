"""Running the replicas of custom and elastic jobs.

Start with `manager.py`, which takes the coordinator's orders, and `replica.py`, the life of one replica. `programs.py`
starts its program, `saving.py` keeps its files, and `log.py` sends its output.
"""
