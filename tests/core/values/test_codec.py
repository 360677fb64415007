import json
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from covey.core.storage import files
from covey.core.values import codec, nested

dtypes = st.sampled_from([*"?bhilBHILefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]).map(np.dtype)


@st.composite
def arrays(draw):
    dtype, shape = draw(dtypes), draw(hnp.array_shapes(min_dims=0, min_side=0, max_side=4))
    array = draw(hnp.arrays(np.uint8, shape)).astype(dtype)
    return draw(
        st.sampled_from(
            [array, array.T, np.rollaxis(array, -1) if shape else array, array[()], array[::2] if shape else array]
        )
    )


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays()
all_values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


def describe(value):
    def leaf(thing):
        if isinstance(thing, np.ndarray):
            return f"{thing.dtype} {thing.shape} {np.isfortran(thing)} {thing.tobytes()}"
        return f"{type(thing)} {thing!r}"

    return repr(nested.map_leaves(leaf, value))


def encoded(value):
    return b"".join(codec.encode(value))


@given(all_values)
def test_a_value_comes_back_exactly(value):
    value = nested.plain(value)
    assert nested.plain(value) is value
    assert describe(codec.decode(encoded(value))) == describe(value)


@given(all_values, st.data())
def test_damaged_bytes_are_refused_or_read_but_never_crash(value, data):
    whole = bytearray(encoded(value))
    at = data.draw(st.integers(0, len(whole) - 1))
    with pytest.raises(codec.Undecodable):
        codec.decode(whole[:at])
    whole[at] = data.draw(st.integers(0, 255))
    try:
        read = codec.decode(whole)
    except codec.Undecodable:
        return
    assert nested.plain(read) is read


@pytest.mark.parametrize(
    "header",
    [
        {"array": ["object", [1]]},
        {"array": ["finfo", [1]]},
        {"array": ["float32", [2**62, 2**62]]},
        {"array": ["float32", [-1]]},
        {"bytes": -1},
        {"dict": [[[], 1]]},
        {"pickle": "x"},
        json.loads("[" * 50 + "]" * 50),
    ],
    ids=str,
)
def test_an_impossible_header_is_refused(header):
    text = json.dumps(header).encode()
    with pytest.raises(codec.Undecodable):
        codec.decode(struct.pack("<6sHQ", b"COVEY\0", 1, len(text)) + text)


def test_a_newer_format_is_named():
    with pytest.raises(codec.Undecodable, match="format 2"):
        codec.decode(struct.pack("<6sHQ", b"COVEY\0", 2, 4) + b"null")


def test_files_are_loaded_writable_and_viewed_in_place(tmp_path):
    path = tmp_path / "value"
    files.write(path, codec.encode(np.zeros(1000)), durable=True)
    files.write(path, codec.encode({"w": np.arange(3)}), durable=True)  # shorter than what it replaces
    loaded, viewed = codec.load(path), codec.view(path)
    path.unlink()
    loaded["w"] += 1
    assert (loaded["w"].tolist(), viewed["w"].tolist()) == ([1, 2, 3], [0, 1, 2])
