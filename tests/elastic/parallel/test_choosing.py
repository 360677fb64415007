"""The decision, as a pure function."""

import math
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.elastic.messages import codec
from covey.elastic.parallel.deciding import costs
from covey.elastic.parallel.deciding.choosing import NothingFits, PlanChooser
from covey.elastic.parallel.deciding.facts import (
    SHARDINGS,
    BlockProfile,
    Choice,
    Growth,
    ModelProfile,
    NetworkSpeed,
    PassProfile,
    Pins,
    RankBudget,
    RankHardware,
)
from covey.elastic.parallel.remembering import RememberedPlan

M = 1 << 20
quickly = settings(max_examples=60, deadline=None, derandomize=True)


def chooser(depth=8, block=40, saved=4, ranks=4, on_node=4, limit=4000, half=1.0, is_gpu=False, **pins):
    blocks = (BlockProfile(Growth(0, saved * M), Growth(0, saved * M / 16), 1 / depth),) * depth
    full = PassProfile(blocks, Growth(0, M), Growth(0, saved * M / 4), Growth(0.01, 0.02))
    passes = {"float32": full, "bfloat16": replace(full, seconds=Growth(0.01 * half, 0.02 * half))}
    trained = (block * M // 4,) * (4 * depth + 1)
    model = ModelProfile(sum(trained), trained, (block * M,) * depth, passes, update_seconds=1e-9)
    within = NetworkSpeed(1e-4, 2e-10)
    across = within if on_node >= ranks else NetworkSpeed(1e-3, 1e-8)
    hardware = RankHardware(ranks, on_node if not ranks % on_node else 1, is_gpu, across, within, 1e-10, 2e-10)
    return PlanChooser(model, hardware, RankBudget(limit * M, 300 * M), Pins(**pins))


choosers = st.builds(
    chooser,
    depth=st.integers(1, 8),
    block=st.integers(1, 200),
    saved=st.integers(1, 50),
    ranks=st.integers(1, 8),
    on_node=st.integers(1, 4),
    limit=st.integers(400, 6000),
    half=st.sampled_from([0.5, 1.0, 3.0]),
    is_gpu=st.booleans(),
    sharding=st.sampled_from([None, None, None, *SHARDINGS]),
    checkpointing=st.sampled_from([None, None, True, False]),
    micro_batch=st.sampled_from([None, None, 2]),
    batch_size=st.integers(1, 40),
)


def with_limit(one, limit):
    return replace(one, budget=replace(one.budget, limit=limit))


@quickly
@given(choosers)
def test_the_choice_fits_and_keeps_the_pins_or_the_advice_would_work(one):
    try:
        choice = one.choose()
    except NothingFits as error:
        needed = int(re.search(r"take (\d+)M", str(error))[1]) * M
        with_limit(one, needed).choose()
        with pytest.raises(NothingFits):
            with_limit(one, needed - M).choose()
        for ranks in re.findall(r"or (\d+) ranks", str(error)):
            replace(one, hardware=replace(one.hardware, ranks=int(ranks))).choose()
        return
    assert one.peak(choice) <= one.budget.limit
    assert one.pins.micro_batch in (None, choice.micro_batch)
    assert one.pins.checkpointing is None or choice.checkpointing == one.pins.checkpointing * len(one.model.blocks)
    assert one.pins.sharding in (None, "hybrid", choice.sharding) or one.hardware.ranks == 1
    assert not one.hardware.ranks % choice.shards
    times = [one.model.passes[name].seconds.at(1) for name in (choice.precision, "float32")]
    assert times[0] <= times[1]
    assert choice.precision in one.reasons(choice)[2]
    assert one.seconds(with_limit(one, 2 * one.budget.limit).choose()) <= one.seconds(choice)


@quickly
@given(choosers, st.data())
def test_no_other_choice_that_fits_is_faster(one, data):
    one = replace(one, pins=Pins(batch_size=one.pins.batch_size))
    ranks = one.hardware.ranks
    sharding, shards = data.draw(st.sampled_from([("ddp", 1), ("zero", 1), ("fsdp", ranks)][: 3 if ranks > 1 else 1]))
    blocks = data.draw(st.integers(0, len(one.model.blocks)))
    size = data.draw(st.integers(1, math.ceil(one.pins.batch_size / ranks)))
    other = Choice(sharding, shards, "float32", blocks, size, not one.hardware.is_gpu and data.draw(st.booleans()))
    if costs.fits(one.model, one.hardware, one.budget, other):
        assert one.seconds(one.choose()) <= one.seconds(other)


def test_it_shards_further_as_memory_shrinks_and_within_nodes_if_the_network_is_slow():
    model = {"depth": 32, "batch_size": 8, "saved": 1}
    assert [chooser(limit=limit, **model).choose().sharding for limit in (4500, 2500)] == ["zero", "fsdp"]
    assert chooser(limit=2500, ranks=8, **model).choose().sharding == "hybrid"
    assert chooser(half=0.5).choose().precision == "bfloat16"


def test_batch_normalisation_keeps_the_batch_whole_or_is_refused():
    plain = chooser(block=1, saved=20, limit=1500, batch_size=64)
    normalised = replace(plain, model=replace(plain.model, has_batch_norm=True))
    assert plain.choose().micro_batch < normalised.choose().micro_batch == 16
    with pytest.raises(NothingFits, match="pin micro_batch"):
        with_limit(normalised, 700 * M).choose()


def test_a_remembered_plan_holds_until_its_setting_or_its_memory_changes():
    made = RememberedPlan("model", "here", chooser().choose(), [0, 1], ["why"], need=600, limit=1000)
    plan = codec.decode(codec.encode(made), RememberedPlan)
    assert plan == made
    assert [plan.holds("here", limit, 300) for limit in (800, 950, 1100, 2000)] == [False, True, True, False]
    assert not plan.holds("elsewhere", 1000, 300)
    assert [plan.next_ceiling("here", limit, has_failed=True) for limit in (1000, 2000)] == [480, 480]
    assert plan.next_ceiling("elsewhere", 2000, has_failed=True) is None
