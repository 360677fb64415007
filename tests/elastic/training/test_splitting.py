"""`batch.split` on batches whose shapes could be read in more than one way."""

import random
from collections import namedtuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import elastic
from covey.core.errors import UsageError

pytestmark = pytest.mark.services

Pair = namedtuple("Pair", ["tokens", "label"])


def padded(samples, **options):
    import torch

    return torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens in samples], **options)


def unpadded(rows):
    return [[token for token in row if token] for row in rows.tolist()]


# How a sample is made of tokens, how samples are collated, and how to get each sample's tokens back from a batch.
LAYOUTS = {
    "list": (list, list, list),
    "list of dicts": (lambda tokens: {"ids": tokens}, list, lambda data: [one["ids"] for one in data]),
    "list of pairs": (lambda tokens: Pair(tokens, tokens), list, lambda data: [one.tokens for one in data]),
    "columns": (
        lambda tokens: (tokens, tokens),
        lambda samples: tuple(zip(*samples, strict=True)),
        lambda data: list(data[1]),
    ),
    "dict of lists": (list, lambda samples: {"ids": samples, "kind": "text"}, lambda data: data["ids"]),
    "batch first": (list, lambda samples: padded(samples, batch_first=True), unpadded),
    "time first": (list, lambda samples: Pair(padded(samples), None), lambda data: unpadded(data.tokens.T)),
    "default": (
        lambda tokens: {"text": [" ".join(map(str, tokens))] * 2, "length": len(tokens)},
        None,
        lambda data: [list(map(int, text.split())) for text in data["text"][1]],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25)
@given(st.integers(2, 4), st.integers(1, 3), st.data())
def test_each_piece_has_whole_samples(layout, batch_size, size, data):
    make, collate, tokens_in = LAYOUTS[layout]
    lengths = data.draw(st.lists(st.just(batch_size) | st.integers(1, 4), min_size=1, max_size=9))
    tokens = [[10 * number + at + 1 for at in range(length)] for number, length in enumerate(lengths)]
    for batch in elastic.State().batches(list(map(make, tokens)), batch_size, collate_fn=collate):
        pieces = batch.split(size)
        assert [index for piece in pieces for index in piece.indices] == batch.indices
        for piece in pieces:
            assert tokens_in(piece.data) == [tokens[index] for index in piece.indices]


def test_samples_that_are_joined_end_to_end_are_refused():
    import torch

    samples = [torch.ones(2), torch.ones(0), torch.ones(2), torch.ones(0)]
    (batch,) = elastic.State().batches(samples, 4, shuffle=False, collate_fn=torch.cat)
    with pytest.raises(UsageError, match="cannot cut a Tensor"):
        batch.split(2)


def test_finding_the_layout_draws_no_random_number():
    (batch,) = elastic.State().batches([1, 2], 2, collate_fn=lambda samples: [random.random() for _ in samples])
    before = random.getstate()
    assert [piece.data for piece in batch.split(1)] == [batch.data[:1], batch.data[1:]]
    assert random.getstate() == before
