"""Copying the metrics of a federated run or an elastic job to TensorBoard and MLflow.

Each tracker gets a process of its own that follows `metrics.jsonl`. So its library stays out of the app's process and
environment, and a server that is slow or down holds up no round. Start at `trackers.py`, which starts those processes;
they run `exporter.py`.
"""
