import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.node.storage import NodeJobFolder
from covey.node.tasks.call_secrets import CallSecrets
from covey.protocol.messages import Assignment

CODE = "c" * 64
CALL = {"task": "train", "moment": (0, 1, 2, 0), "epoch": "1-1", "arguments": {"inline": "AAAA"}}
TASK = {"id": "t", "job": "first", "kind": "federated", "bundle": {"digest": CODE}, "threads": 1}


def task(call=(), **changes):
    return Assignment(**TASK | {"index": 0, "count": 2, "state": None, "call": CALL | dict(call)} | changes)


def test_a_retry_has_the_same_secret_after_a_restart_and_in_a_resumed_run(tmp_path):
    first = CallSecrets(tmp_path, {}).of(task(), CODE)
    again = task({"epoch": "1-0", "parcels": {1: "BBBB"}}, id="u", job="second", run="first")
    assert CallSecrets(tmp_path, {}).of(again, CODE) == first
    assert (tmp_path / "noise.key").stat().st_mode & 0o077 == 0


def test_no_other_call_has_it(tmp_path, tmp_path_factory):
    calls = [
        {"task": "test"},
        *({"moment": moment} for moment in [(1, 1, 2, 0), (0, 2, 2, 0), (0, 1, 3, 0), (0, 1, 2, 1)]),
        *({"arguments": payload} for payload in [{"inline": "AAAB"}, {"blob": "a" * 64}, {"blob": "b" * 64}]),
        {"parcels": {0: "BBBB"}},
    ]
    others = [{"job": "second"}, {"index": 1}, {"count": 3}, {"state": "1-1-a-b"}, {"state": "1-1-a-c"}]
    here = CallSecrets(tmp_path, {})
    secrets = [
        *(here.of(one, CODE) for one in [task(), *map(task, calls), *(task(**other) for other in others)]),
        here.of(task(), "d" * 64),
        CallSecrets(tmp_path, {"data": "other.csv"}).of(task(), CODE),
        CallSecrets(tmp_path_factory.mktemp("other-node"), {}).of(task(), CODE),
    ]
    assert len(set(secrets)) == len(secrets)


@pytest.mark.parametrize("left", ["", "0"])
def test_a_key_that_was_cut_short_is_not_used(tmp_path, left):
    (tmp_path / "noise.key").write_text(left)
    CallSecrets(tmp_path, {})
    assert len((tmp_path / "noise.key").read_text()) == 64


@given(digests=st.lists(st.sampled_from(["a" * 64, "b" * 64]), min_size=2, max_size=2))
def test_a_state_that_is_made_again_counts_by_its_content(tmp_path_factory, digests):
    folder = tmp_path_factory.mktemp("node")
    secrets = CallSecrets(folder, {})
    versions = [NodeJobFolder(folder).new_version("1-1", secrets.of(task(), CODE), digest) for digest in digests]
    assert versions[0] != versions[1]
    assert len({secrets.of(task(state=version), CODE) for version in versions}) == len(set(digests))


def test_a_table_that_is_edited_before_a_retry_does_not_meet_the_same_noise(tmp_path):
    table = tmp_path / "patients.csv"
    table.write_text("age\n40\n")
    secrets = CallSecrets(tmp_path, {"data": str(table)})
    first = secrets.of(task(), CODE)
    assert secrets.of(task(), CODE) == first
    table.write_text("age\n40\n73\n")
    assert secrets.of(task(), CODE) != first
