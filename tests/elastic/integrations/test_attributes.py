"""What hooks keep in attributes, through a snapshot and into the objects of a new start."""

import collections
import dataclasses
import random
import tempfile
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import UsageError

pytestmark = pytest.mark.services

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Meter:
    total: object


class Hooks:
    pass


def start(**attributes):
    import torch

    from covey.elastic.integrations.attributes import HookAttributes

    hooks = Hooks()
    vars(hooks).update(attributes)
    return hooks, HookAttributes(torch.nn.Module(), [hooks], [])


def restore(before, after, *, is_resized=False):
    from covey.elastic.training.snapshot import Snapshot, SnapshotPlan

    plan = SnapshotPlan({"saved": before.state_dict()})
    buffer = bytearray(plan.size)
    plan.write(memoryview(buffer))
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(buffer)
        saved = Snapshot(file.fileno()).read("saved")
    after.load_before_hooks(saved)
    after.load_after_hooks(saved, is_resized=is_resized)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(lambda members: collections.deque(members, 3))
        | st.dictionaries(st.integers(), inner, max_size=3).map(lambda items: collections.defaultdict(list, items))
        | st.builds(Pair, inner, inner)
        | st.builds(Meter, inner)
    ),
    max_leaves=5,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(VALUES, VALUES)
def test_any_value_comes_back_over_any_other(value, fresh):
    (hooks, before), (restarted, after) = start(), start(value=fresh)
    hooks.value = value
    restore(before, after)
    assert repr(restarted.value) == repr(value)


def test_what_has_not_changed_follows_the_script_and_what_cannot_be_saved_is_named(capsys):
    hooks, before = start(rate=0.1, draws=random.Random(0), locks=[])
    hooks.draws.random()
    hooks.locks.append(threading.Lock())
    restarted, after = start(rate=0.2, draws=random.Random(0), locks=[])
    restore(before, after)
    assert (restarted.rate, restarted.draws.random(), restarted.locks) == (0.2, hooks.draws.random(), [])
    assert "Hooks 0.locks starts afresh" in capsys.readouterr().err


def test_a_model_that_only_a_past_step_has_made_is_refused():
    import torch

    (hooks, before), (_, after) = start(average=None), start(average=None)
    hooks.average = torch.nn.Linear(1, 1)
    with pytest.raises(UsageError, match=r"a Linear in Hooks 0\.average"):
        restore(before, after)
