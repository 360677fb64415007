"""Running a program in a container.

Start with `engine.py`, for podman and Docker. `apptainer.py` and `pod_container.py` do the same on Slurm and in a
Kubernetes pod. `registry.py` talks to registries.
"""
