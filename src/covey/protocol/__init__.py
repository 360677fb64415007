"""What travels between machines. The modules here are the wire types; start with `states.py` and `messages.py`.

- `client/`: the HTTP client, and moving files with it.
- `bundles/`: choosing, packing and signing the code of a job.
- `devices/`: the messages of the device protocol.
- `job_files/`: the records that go with a job's outputs.
"""
