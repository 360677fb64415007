"""What a rank trains on in each step. Start with `source.py`, which says what each kind of loop has to provide.

`batches.py` deals out a data set in the order of `order.py`. `loaders.py` follows a script's own DataLoader, with
`samplers.py`. `streams.py` deals out a stream, which `stream_reader.py` reads and `stream_probe.py` tries out.
"""
