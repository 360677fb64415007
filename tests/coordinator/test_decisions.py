from hypothesis import given
from hypothesis import strategies as st

from covey.coordinator.federated.decisions import MAX_CRASHES, after_server_process, place
from covey.protocol.messages import Node
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import JobState
from covey.runtimes.execution.app_process import ProcessEnding


def node(name, **terms):
    return Node(name=name, online=True, trouble=None, joined=0, token="t", **terms)


def spec(clients):
    return FederatedSpec(bundle={"digest": "0" * 64}, clients=clients)


@given(st.dictionaries(st.sampled_from("abcdefg"), st.integers(0, 9)), st.integers(1, 7), st.integers(0, 9))
def test_nodes_present_go_by_name_and_later_ones_by_arrival(since, count, submitted):
    chosen = place(spec(count), [node(name) for name in "gfedcba"], since, submitted).nodes
    present = sorted(name for name in since if since[name] <= submitted)
    assert len(chosen) == (count if len(since) >= count else 0)
    assert chosen[: len(present)] == present[: len(chosen)]
    later = [since[name] for name in chosen[len(present) :]]
    assert later == sorted(later)


def test_a_waiting_job_says_for_whom():
    nodes = [node("a"), node("b", accept=["custom"]), node("c")]
    refusal = "; not accepting this kind of job, its signer or its runtime: b"
    assert place(spec(3), nodes, {"a": 0, "b": 0}, 0)[:2] == ([], f"waiting for 3 nodes, of which 1 are here{refusal}")
    assert place(spec(["c", "a"]), nodes, {"a": 0}, 0)[:2] == ([], "waiting for c")
    assert place(spec(["c", "a"]), nodes, {"a": 5, "c": 0}, 0).nodes == ["a", "c"]


def test_a_server_process_that_keeps_dying_fails_its_job_but_a_full_disk_does_not():
    states = [
        after_server_process(None, ProcessEnding(-9, None, False), crashes).state for crashes in range(MAX_CRASHES)
    ]
    assert states == [JobState.RUNNING] * (MAX_CRASHES - 1) + [JobState.FAILED]
    assert [after_server_process(None, ProcessEnding(None, "no", full), 99).state for full in (True, False)] == [
        "running",
        "failed",
    ]
