"""What a rank trains on in each step. Start with `source.py`, which says what each kind of loop has to provide.

`batches.py` deals out a data set in the order of `order.py`. `loaders.py` follows a script's own DataLoader, with
`samplers.py`. `stream_batches.py` and `stream_loaders.py` do the same for a stream. They share `streams.py`, for which
`stream_reader.py` reads the stream and `stream_probe.py` tries it out.
"""
