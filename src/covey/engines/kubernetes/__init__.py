"""The Kubernetes engine. A claim is a pod, and a secret with its ticket.

Start with `engine.py`, which calls the API. `pods.py` writes a pod's manifest and reads its status.
"""
