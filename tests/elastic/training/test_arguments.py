"""Telling whether a script's arguments are those that its checkpoints were made with."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import UsageError
from covey.core.secrets import arguments


def check(before, now):
    arguments.check_unchanged(arguments.recorded(before.split()), arguments.recorded(now.split()))


@pytest.mark.parametrize(
    ("before", "now"),
    [("--lr 0.1 --data d", "--data=d --lr=0.1"), ("lr=1 +model.depth=2", "+model.depth=2 lr=1"), ("-x -1", "-x=-1")],
)
def test_another_spelling_is_the_same_run(before, now):
    check(before, now)


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [
        ("--lr 0.1 --epochs 3", "--lr 1e-3 --epochs 3", "--lr was 0.1 and is now 1e-3. "),
        ("--shift -1", "--shift -2", "--shift was -1 and is now -2"),
        ("", "--amp", "--amp is new"),
        ("--amp", "", "--amp is gone"),
        ("-v", "-v -v", "-v has changed"),
        ("--data a", "--data b", "--data has changed"),
        ("a b", "b a", "an argument without a flag has changed"),
        ("--on x=1 --off y=1", "--on y=1 --off x=1", "--on has changed, --off has changed"),
        ("lr=1", "lr=2", "lr was 1 and is now 2"),
    ],
)
def test_a_change_is_named(before, now, change):
    with pytest.raises(UsageError, match="--force") as refusal:
        check(before, now)
    assert change in str(refusal.value)


def test_a_key_among_the_arguments_is_not_recorded():
    words = ["hunter2==", "token=hunter2", "--key", "hunter2", "--url=https://me:hunter2@host"]
    assert "hunter2" not in json.dumps(arguments.recorded(words))


words = st.text(st.characters() | st.sampled_from("-=a1\udcff"), max_size=6)


@given(st.lists(words, max_size=5), words)
def test_any_words_can_be_stored_and_one_more_is_a_change(some, another):
    stored = arguments.read(json.loads(json.dumps(arguments.recorded(some))))
    arguments.check_unchanged(stored, arguments.recorded(some))
    with pytest.raises(UsageError):
        arguments.check_unchanged(stored, arguments.recorded([*some, another]))
