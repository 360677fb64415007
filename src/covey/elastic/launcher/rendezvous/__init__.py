"""How one command on each node forms a job with no coordinator, as under torchrun.

The command at the endpoint hosts the rendezvous (`server.py`), which forms generations by the rules in
`membership.py`. Every command is its client (`client.py`), and runs a launcher as it says (`launching.py`).
"""
