"""The coordinator: an HTTP API over a database and a queue of jobs. It never imports or runs user code itself.

Start with `server.py`, which starts one, and `coordinator.py`, which holds its parts. `api/` has the routes, `store/`
the database, and `scheduling/` the decisions that `scheduler.py` carries out. `federated/` and `devices/` serve
federated jobs, `provisioning/` starts pilots on engines, and `job_files/` keeps uploads and outputs.
"""
