"""What a launcher keeps: snapshots in memory, checkpoints on disk, and the job's records.

Start with `snapshot_buffers.py`.
"""
