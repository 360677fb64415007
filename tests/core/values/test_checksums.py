import random
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from covey.core.values.checksums import quick_checksum


@given(st.integers(1, 5000), st.lists(st.integers(0, 5000), max_size=6), st.integers(0, 40_000))
def test_it_does_not_depend_on_the_cuts_and_shows_any_flipped_bit(length, cuts, bit):
    data = bytearray(random.Random(length).randbytes(length))
    whole = quick_checksum([data])
    assert quick_checksum(data[start:end] for start, end in pairwise([0, *sorted(cuts), 5000])) == whole
    data[bit // 8 % length] ^= 1 << bit % 8
    assert quick_checksum([data]) != whole
