"""Which process is let in as a node or device, against a clock of the test's own."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.coordinator.instances import Admission, Instances
from covey.protocol.instance import Instance

ADMIT, WAIT, RUNNING_ELSEWHERE, SUPERSEDED = Admission
HERE, THERE = Instance("here", 5), Instance("there", 9)


class Door:
    def __init__(self):
        self.now, self.has_job, self.rows = 0.0, True, {}
        self.restart()

    def restart(self):
        batch_writer = SimpleNamespace(put=lambda _, **row: self.rows.update({row["name"]: tuple(row.values())}))
        stored = [row for row in self.rows.values() if row[2]]
        self.instances = Instances(batch_writer, SimpleNamespace(now=lambda: self.now), stored)

    def ask(self, instance, after=0.0, token="t"):
        self.now += after
        return self.instances.admit("north", token, instance, lambda: self.has_job)


@pytest.fixture
def door():
    door = Door()
    assert door.ask(HERE) is ADMIT
    return door


def test_a_restart_in_the_same_folder_gets_in_at_once_and_the_dead_process_does_not_come_back(door):
    assert [door.ask(HERE._replace(started=6)), door.ask(HERE)] == [ADMIT, WAIT]


def test_a_moved_folder_gets_in_once_the_holder_is_silent_or_has_stopped(door):
    assert [door.ask(THERE), door.ask(HERE, 0.1), door.ask(THERE, 7), door.ask(THERE, 2)] == [WAIT, ADMIT, WAIT, ADMIT]
    door.instances.release("north")
    door.restart()
    assert door.ask(HERE) is ADMIT


def test_a_copy_is_refused_also_if_it_is_first_at_a_restarted_coordinator(door):
    door.now += 100
    door.restart()
    assert [door.ask(THERE), door.ask(HERE, 3), door.ask(THERE)] == [WAIT, ADMIT, RUNNING_ELSEWHERE]


def test_a_refused_copy_cannot_take_over_in_the_middle_of_a_job(door):
    assert [door.ask(THERE), door.ask(HERE, 3), door.ask(THERE)] == [WAIT, ADMIT, RUNNING_ELSEWHERE]
    assert door.ask(THERE._replace(started=10), 60) is SUPERSEDED
    door.has_job = False
    assert door.ask(THERE._replace(started=11)) is ADMIT


def test_a_name_that_has_been_given_to_another_token_starts_afresh(door):
    assert door.ask(THERE, token="new") is ADMIT


def test_copies_of_a_device_cannot_take_turns_however_seldom_they_call():
    door = Door()
    assert door.ask(Instance("a", 1, 3)) is ADMIT
    assert door.ask(Instance("b", 1, 3), 100) is ADMIT  # or a was killed, and rebooted, before it had stored 4
    assert door.ask(Instance("a", 1, 4), 100) is ADMIT
    assert [door.ask(Instance("b", 2, generation), 100) for generation in (3, 4)] == [SUPERSEDED] * 2
    assert door.ask(Instance("rebooted", 1, 5), 100) is ADMIT


@given(st.lists(st.tuples(st.sampled_from(["copy", "restart", "other"]), st.floats(0, 3)), max_size=40))
def test_while_the_holder_keeps_calling_no_copy_is_ever_let_in(steps):
    door = Door()
    for number, (step, seconds) in enumerate(steps):
        assert door.ask(HERE) is ADMIT
        if step == "restart":
            door.restart()
        assert door.ask(THERE if step == "copy" else Instance("other", number), seconds) is not ADMIT


@given(st.text() | st.from_regex(r"[a-z]{0,3}\.\d{0,30}\.\d{0,12}"))
def test_any_header_is_read_or_refused(text):
    instance = Instance.parse(text)
    assert instance is None or Instance.parse(str(instance)) == instance
