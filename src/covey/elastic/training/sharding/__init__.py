"""What torch's sharded tensors and optimisers look like from one rank. Start with `dtensors.py`."""
