import pytest

# For tests that import TensorFlow, Keras or JAX into pytest itself: one worker then spends those seconds, not each.
tensorflow_or_jax = pytest.mark.xdist_group("tensorflow-or-jax")
