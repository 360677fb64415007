"""Covey trains models across machines that nobody can rely on."""

import sys

__version__ = "0.1.0"

# Before any other import, since those would fail in ways that explain nothing.
if sys.platform not in ("linux", "android"):
    sys.exit(
        f"error: Covey needs Linux, and this is {sys.platform}. On Windows, install it in WSL 2 (`wsl --install`). "
        "On macOS and others, install it in a Linux container (`docker run -it python:3.12 bash`) or virtual machine."
    )
