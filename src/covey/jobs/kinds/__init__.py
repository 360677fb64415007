"""One module for each kind of job. Each builds its spec, and hands it to `submit_job` in `jobs/submitting.py`.

Start at `federated.py` (`covey run`), `elastic.py` (`covey launch`), `custom.py` (`covey submit`) or `runtime.py`
(`covey runtime`). `replicated.py` and `dependencies.py` have what custom and elastic jobs share.
"""
