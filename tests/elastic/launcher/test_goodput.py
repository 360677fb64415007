from hypothesis import given
from hypothesis import strategies as st

from covey.elastic.launcher.goodput import _SLOTS, _extended


@given(st.lists(st.tuples(st.floats(0.01, 1000), st.integers(1, 50)), min_size=1, max_size=10))
def test_a_course_stays_short_and_ordered_and_loses_no_sample(stretches):
    course, now, samples = [(0.0, 0, 1)], 0.0, 0
    for pause, steps in stretches:
        for _ in range(steps):
            now, samples = now + pause, samples + 7
            course = _extended(course, now, 7, 2)
    times = [point[0] for point in course]
    assert (course[0], course[-1]) == ((0, 0, 1), (now, samples, 2))
    assert times == sorted(set(times))
    assert len(course) <= _SLOTS + 2
