"""The coordinator's side of devices: who they are, whether to believe them, and which of them a round takes.

A call that is put out to devices is an opening, and a device that takes it has a seat there. Start with
`population.py`, which decides who gets one. `dispatch.py` connects it to requests, and `attestation.py` checks devices.
"""
