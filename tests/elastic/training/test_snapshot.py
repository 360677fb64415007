import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from covey.core import linux

pytestmark = pytest.mark.services

DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "complex128", "int64", "uint8", "bool"]


@st.composite
def tensors(draw):
    import torch

    shape = draw(arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    tensor = torch.rand(shape).mul(9).to(getattr(torch, draw(st.sampled_from(DTYPES))))
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


keys = st.text("a.0", max_size=3) | st.integers(0, 1)  # so that paths clash
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | tensors()
states = st.recursive(
    leaves | arrays.arrays("int16", (2, 2)) | st.frozensets(st.integers(), max_size=1),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@given(states)
def test_a_state_comes_back_as_it_was_and_safetensors_can_read_it(state):
    import torch
    from safetensors.torch import load

    from covey.elastic.training.snapshot import Snapshot, SnapshotPlan

    plan = SnapshotPlan({"state": state})
    buffer = memoryview(bytearray(plan.size))
    plan.write(buffer)
    with (
        os.fdopen(linux.memory_file("snapshot"), "wb", buffering=0) as file,
        torch._tensor_str.printoptions(precision=17),
    ):
        file.write(buffer)
        assert repr(Snapshot(file.fileno()).read("state")) == repr(state)
    assert sum(one.nbytes for one in load(bytes(buffer)).values()) == plan.size - 8 - int.from_bytes(
        buffer[:8], "little"
    )
