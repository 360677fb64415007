"""`elastic.attach`, for trainers that own the training loop.

`attaching.py` picks the trainer's own module. Each of those makes a `BatchFeed` from the trainer's objects, and has
the trainer take its batches from there. The feed saves between one optimiser step and the next. `attributes.py`
keeps what hooks have put on the model and the callbacks.
"""
