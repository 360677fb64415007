"""What a command runs on the user's own machine, for as long as the command lasts.

With no coordinator named, `covey run` goes to `simulation.py`, `covey launch` to `launch.py`, and `covey submit` gets
a `private_coordinator.py`. `cluster.py` is `covey up`, `new_app.py` is `covey new`, and `runtime_builds.py` has the
steps of `covey runtime build` and `covey runtime test`.
"""
