"""The limits on what `covey stacks` collects."""

from contextlib import ExitStack

import pytest

from covey.coordinator.stack_requests import MAX_CHARACTERS, MAX_OPEN, StackRequests
from covey.coordinator.store.database import Conflict
from covey.protocol.replicas import RankStack


def test_an_answer_has_a_largest_size_and_keeps_short_stacks_whole():
    requests, replicas = StackRequests(), list("abcdefgh")
    with requests.opened(replicas) as request:
        requests.hear("a", [RankStack(rank=0, stack="short")])
        for replica in replicas[1:]:
            requests.hear(replica, [RankStack(rank=rank, stack="x" * 20_000) for rank in range(256)])
    first, *rest = (one.stack for answer in request.answers.values() for one in answer)
    assert first == "short"
    assert all(stack.startswith("x") and stack.endswith("(cut short)") for stack in rest)
    assert sum(map(len, rest)) <= MAX_CHARACTERS


def test_only_so_many_callers_wait_at_once():
    requests = StackRequests()
    with ExitStack() as waiting:
        for _ in range(MAX_OPEN):
            waiting.enter_context(requests.opened(["a"]))
        with pytest.raises(Conflict, match="try again"):
            waiting.enter_context(requests.opened(["a"]))
    with requests.opened(["a"]) as request:
        assert request.awaited == {"a"}
