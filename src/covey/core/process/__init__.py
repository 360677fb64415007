"""Child processes: starting and ending them, and their share of the machine.

Start with `supervisor.py`, through which every child process goes.
"""
