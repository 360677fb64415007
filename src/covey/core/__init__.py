"""What every other package stands on. It knows nothing of jobs, rounds or nodes.

- `values/`: arrays, and the codec that turns nested values into bytes.
- `storage/`: files that survive a crash, blobs, and SQLite's checks.
- `process/`: starting, watching and ending process trees.
- `hooks/`: what is wrapped in the libraries that a script uses.
- `secrets/`: finding and masking secrets.
- `text/`: reading numbers, durations and TOML as people write them.
- `console/`: what commands print, and their exit codes.

Start with `errors.py`, which has the errors that users see.
"""
