"""What devices, the coordinator and a server process say to each other.

Start with `messages.py`, which has the bodies that docs/device-protocol.md describes.
"""
