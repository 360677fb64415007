import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of


@pytest.fixture(autouse=True, scope="module")
def no_telemetry():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLWR_TELEMETRY_ENABLED", "0")
        yield


@given(
    arrays_of.arrays(arrays_of.scalar_dtypes(), arrays_of.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.booleans(),
)
def test_the_short_cut_gives_what_numpy_does(array, transposed):
    from covey.flower.messages import arrays

    array = array.T if transposed else array
    np.save(saved := io.BytesIO(), array)
    for _ in range(2):  # the second time, the header is known
        made = arrays.write(array)
        assert (made.data, made.dtype, made.shape) == (saved.getvalue(), str(array.dtype), array.shape)
        found = arrays.read(made)
        assert (found.tobytes(), found.dtype, found.shape) == (array.tobytes(), array.dtype, array.shape)
        assert found.flags.writeable


def test_an_array_that_is_cut_short_is_still_an_error():
    from covey.flower.messages import arrays

    made = arrays.write(np.ones(5))
    arrays.read(made)
    made.data = made.data[:-8]
    with pytest.raises(ValueError, match="EOF"):
        arrays.read(made)


numbers = st.integers() | st.floats()
scalars = [st.integers(), st.floats(), st.booleans(), st.text(), st.binary()]


@given(
    st.dictionaries(st.text(), st.one_of(*scalars, *map(st.lists, scalars)), max_size=4),
    st.dictionaries(st.text(), numbers | st.lists(st.floats()), max_size=4),
    st.dictionaries(st.text(), arrays_of.arrays(np.float32, arrays_of.array_shapes(min_dims=0)), max_size=3),
)
def test_records_come_back_as_they_were_and_in_their_order(config, metrics, weights):
    from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

    from covey.flower.messages import records

    own = ArrayRecord({name: Array(array) for name, array in weights.items()})
    content = RecordDict({"z": MetricRecord(metrics), "m": own, "a": ConfigRecord(config)})
    found = records.unpack(*records.pack(content))
    assert (list(found), repr(found)) == (["z", "m", "a"], repr(content))
