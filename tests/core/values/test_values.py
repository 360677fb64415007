import collections
import enum

import ml_dtypes
import numpy as np
import pytest

from covey.core.process.shared_memory import Mailbox
from covey.core.values.nested import UnsupportedValue, jsonable, plain
from tests.frameworks import tensorflow_or_jax


def test_look_alikes_become_the_plain_types():
    colour = enum.StrEnum("Colour", ["red"]).red
    given = collections.OrderedDict({np.int64(1): bytearray(b"x"), colour: np.arange(2, dtype=">i4")})
    result = plain(given)
    assert [type(thing) for thing in (result, *result, result[1])] == [dict, int, str, bytes]
    assert (result["red"].dtype, result["red"].tolist()) == (np.int32, [0, 1])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, {2}]}, r"a set at 'a'\[1\]"),
        ({"a": np.array(["x"])}, "dtype <U1 at 'a'"),
        (np.array([None]), "dtype object"),
        ({(1, 2): 3}, r"the key \(1, 2\)"),
    ],
)
def test_what_cannot_be_sent_is_named(value, message):
    with pytest.raises(UnsupportedValue, match=message):
        plain(value)


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UnsupportedValue, match="contains itself"):
        plain(loop)


def test_jsonable():
    value = {"a": np.float32(0.5), "b": np.eye(2, dtype=bool), "c": np.ones(1, ml_dtypes.bfloat16)}
    assert repr(jsonable(value)) == "{'a': 0.5, 'b': [[True, False], [False, True]], 'c': [1.0]}"


def test_a_mailbox_grows_and_can_be_cleared_from_either_side():
    mailbox = Mailbox()
    reader = Mailbox(mailbox.fd)
    assert reader.read() == []
    for note in ("order", "short", "long" * 100_000):
        mailbox.post(note)
    assert reader.read(skip=1) == ["short", "long" * 100_000]
    reader.clear()
    mailbox.post("next")
    assert reader.read() == ["next"]
    mailbox.close()


@pytest.mark.services
@tensorflow_or_jax
def test_tensors_of_torch_and_jax_are_accepted():
    import jax.numpy as jnp
    import torch

    arrays = plain(
        {
            "grad": torch.ones(2, requires_grad=True),
            "half": torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16).T,
            "counter": torch.tensor(7),
            "jax": jnp.full(2, 1.5, jnp.bfloat16),
        }
    )
    assert {name: (type(a), a.dtype.name, a.tolist()) for name, a in arrays.items()} == {
        "grad": (np.ndarray, "float32", [1, 1]),
        "half": (np.ndarray, "bfloat16", [[1.5, 3], [2, 4]]),
        "counter": (np.ndarray, "int64", 7),
        "jax": (np.ndarray, "bfloat16", [1.5, 1.5]),
    }
