"""One exchange: choosing a cohort, sending it a call, and adding up what comes back.

Start with `sending.py`, which hands a call to the fleet. `request.py` checks the options, `cohort.py` and
`selection.py` pick the clients, `tally.py` takes the replies, and `fold.py` adds them in a fixed order. `stream.py`
holds asynchronous rounds.
"""
