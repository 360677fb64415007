"""The generators of a node's worker. Those of frameworks are tried in a process that has not imported them yet."""

import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.federated.tasks import seeding
from covey.federated.tasks.secret_seeding import SecretGenerators

START = """
import random
import numpy as np
from covey.federated.tasks.secret_seeding import SecretGenerators
generators = SecretGenerators()
generators.watch_imports()
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", START + textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def filled(secret):
    """The words of both twisters, and a normal deviate of each, which leaves another in hand."""
    SecretGenerators().fill(secret)
    words = [*random.getstate()[1][:624], *np.random.get_state()[1].tolist()]
    return words, random.gauss(), np.random.normal()


@given(st.lists(st.binary(min_size=32, max_size=32), min_size=2, max_size=2, unique=True))
def test_every_word_follows_from_the_secret_and_nothing_from_the_call_before(secrets):
    with seeding.kept():
        first, other, again = map(filled, [*secrets, secrets[0]])
    assert first == again
    assert len({*first[0], *other[0]}) > 4 * 624 - 4


def test_an_app_may_have_given_numpy_another_kind_of_generator():
    twister = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        draws = [SecretGenerators().fill(secret) or np.random.random() for secret in (b"a", b"b", b"a")]
    finally:
        np.random.set_bit_generator(twister)
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.services
def test_torch_is_filled_whole_when_a_task_imports_it_and_so_are_a_loaders_workers():
    run("""
        def draw(*_):
            return random.random(), np.random.random(), torch.randn(1, dtype=torch.double).item()

        def is_seeded(*_):
            seeded = torch.Generator().manual_seed(torch.initial_seed())
            return bool((torch.rand(4) == torch.rand(4, generator=seeded)).all())

        def load(secret, collate=draw, **options):
            generators.fill(secret)
            public = torch.Generator().manual_seed(0)
            options |= {"num_workers": 2, "collate_fn": collate, "generator": public}
            loader = torch.utils.data.DataLoader(range(2), **options)
            return [tuple(batch) if collate is draw else batch for _ in range(2) for batch in loader]

        generators.fill(b"a")
        import torch
        first = draw()
        generators.fill(b"a")
        assert draw() == first
        generators.fill(b"b")
        assert not {*draw()} & {*first}
        assert not is_seeded()

        # NumPy's twister, given the words that we take for torch's, shows that they are.
        generators.fill(b"a")
        twin, words = np.random.RandomState(), torch.get_rng_state().numpy()[24:5016].view(np.uint64)
        twin.set_state(("MT19937", words, 624))
        assert torch.randint(256, [700]).tolist() == (twin.randint(2**32, size=700, dtype=np.uint32) % 256).tolist()

        batches = load(b"a")
        assert batches == load(b"a")
        assert len({number for batch in batches + load(b"b") for number in batch}) == 24
        assert load(b"a", is_seeded) == [False] * 4
        assert load(None, is_seeded) == [True] * 4
        assert load(b"a", is_seeded, worker_init_fn=torch.manual_seed) == [True] * 4
    """)


@pytest.mark.services
def test_tensorflow_and_keras_never_give_two_calls_the_same_noise():
    run("""
        import keras
        import tensorflow as tf

        def call(secret):
            generators.fill(secret)
            return [float(noise[0]) for noise in (keras.random.normal([1]), tf.random.normal([1]), traced())]

        for _ in range(2):
            keras.utils.set_random_seed(0)  # as at the top of an app
            public = float(tf.random.normal([1])[0])
            keras.utils.set_random_seed(0)
            traced = tf.function(lambda: tf.random.normal([1]))
            calls = [[public], call(b"a"), call(b"b")]
            assert len({noise for one in calls for noise in one}) == 7
            assert call(b"a")[0] == calls[1][0]
            tf.config.experimental.enable_op_determinism()
    """)
