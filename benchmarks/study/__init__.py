"""What the strategies achieve on Fashion-MNIST. `python -m benchmarks.strategies` runs it."""
