import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from covey.elastic.training.data.order import DataPosition, SampleOrder, permute

orders = st.builds(
    SampleOrder,
    st.integers(1, 200),
    st.integers(1, 40),
    st.integers(1, 3),
    st.none() | st.text(max_size=3),
    st.booleans(),
)


def steps(order, start, world):
    """Each step's end, and the samples of all the ranks."""
    ranks = [order.shares(start, rank, world) for rank in range(world)]
    return [(shares[0].end, [i for share in shares for i in share.indices]) for shares in zip(*ranks, strict=True)]


@given(orders, st.integers(1, 9))
def test_each_sample_comes_once_an_epoch(order, world):
    size = order.length - order.length % order.batch_size * order.drop_last
    samples = [index for _, batch in steps(order, DataPosition(), world) for index in batch]
    assert len(samples) == size * order.epochs
    for epoch in np.reshape(samples, (order.epochs, size)):
        assert len(set(epoch) & set(range(order.length))) == size


@given(orders, st.integers(1, 9), st.data())
def test_any_world_size_goes_on_with_the_same_batches(order, world, data):
    whole = steps(order, DataPosition(), 1)
    done = data.draw(st.integers(0, len(whole)))
    start = whole[done - 1][0] if done else DataPosition()
    assert steps(order, start, world) == whole[done:]
    assert order.steps_from(start) == len(whole) - done


def test_an_epoch_longer_than_a_block_is_still_a_permutation():
    batches = steps(SampleOrder(40_001, 300, 1, "key", False), DataPosition(), 2)
    assert sorted(index for _, batch in batches for index in batch) == list(range(40_001))
    assert [len(batch) for _, batch in batches] == [300] * 133 + [101]


def test_the_permutation_that_checkpoints_rest_on_stays_as_it_is():
    assert permute(np.arange(10), 10, "0 0 0").tolist() == [1, 5, 6, 4, 0, 7, 9, 8, 3, 2]
    assert permute(np.arange(3), 10**12, "7 1 2").tolist() == [521680041919, 664089769982, 447482639437]
