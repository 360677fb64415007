"""The rendezvous's decisions, and reading torchrun's flags."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from covey.core.errors import UsageError
from covey.elastic.launcher.rendezvous.membership import Membership
from covey.elastic.launcher.rendezvous.settings import read_rendezvous
from covey.elastic.messages.rendezvous import ExitOrder, JobIdentity, JobTerms, NodeEnding, NodeReport, NumberedRun


def node(id, terms, **fields):
    return NodeReport(id, id, terms, None, NumberedRun(0, ""), port=1, **fields)


def trained_pair():
    terms = JobTerms(1, "x", 2, 2)
    membership, pair = Membership(terms, 0, 0), [node("a", terms, is_host=True), node("b", terms)]
    for one in pair:
        membership.hear(one, 0)
    assert membership.next_generation(0)
    return membership, *pair


@pytest.mark.parametrize("seed", range(30))
def test_generations_fit_the_range_and_settle_whoever_comes_and_goes(seed):
    rng = Random(seed)
    least = rng.randint(1, 3)
    terms = JobTerms(1, "x", least, least + rng.randint(0, 2))
    membership, nodes, latest = Membership(terms, 0, 0), {"z": node("z", terms, is_host=True)}, None
    for turn in range(40):
        guests = sorted(nodes.keys() - {"z"})
        if guests and rng.random() < 0.45:
            membership.drop(nodes.pop(rng.choice(guests)).id)
        else:
            nodes[str(turn)] = node(str(turn), terms)
        before, formed = latest, []
        for now in range(4 * turn, 4 * turn + 4):
            for one in nodes.values():
                membership.hear(replace(one, attempts=latest.number if latest else 0), now)
            formed += filter(None, [membership.next_generation(now)])
            latest = formed[-1] if formed else latest
        assert len(formed) <= (len(nodes) >= least)
        assert membership.is_running() == (len(nodes) >= least)
        assert not membership.verdict()
        if membership.is_running():
            ids = [member.id for member in latest.members]
            assert ids[0] == "z"
            assert len(set(ids) & nodes.keys()) == len(ids) == min(len(nodes), terms.max_nodes)
            assert {member.id for member in (before.members if before else ())} & nodes.keys() <= set(ids)


def test_a_job_has_finished_only_once_its_leader_has():
    membership, leader, other = trained_pair()
    membership.hear(replace(other, attempts=1, ending=NodeEnding(0, "", False)), 1)
    assert not membership.verdict()
    assert not membership.next_generation(2)
    membership.hear(replace(leader, ending=NodeEnding(1, "the disk is full", False)), 2)
    assert membership.verdict() == ExitOrder(1, "on a: the disk is full")


def test_the_rest_are_regrouped_only_once_they_have_seen_a_loss_themselves():
    terms = JobTerms(1, "x", 1, 2)
    membership, host = Membership(terms, 0, 5), node("a", terms, is_host=True)
    membership.hear(host, 0)
    membership.hear(node("b", terms), 0)
    assert membership.next_generation(0)
    membership.drop("b")
    for now in (1, 2):
        membership.hear(host, now)
        assert not membership.next_generation(now)
    membership.hear(replace(host, done_with=1), 3)
    assert membership.next_generation(3)


def test_nodes_that_meet_but_never_start_are_told_why():
    membership, *pair = trained_pair()
    for now in range(1, 20):
        for one in pair:
            membership.hear(replace(one, done_with=now), now)
        membership.next_generation(now)
    assert "not all can reach a" in membership.verdict().detail


def test_a_home_key_counts_only_if_all_have_it_and_is_then_asked_of_all():
    membership, *pair = trained_pair()
    membership.hear(replace(pair[0], home_key="k"), 1)
    assert not membership.common_home_key()
    membership.hear(replace(pair[1], home_key="k"), 1)
    assert membership.common_home_key() == "k"
    membership.job = JobIdentity("1", NumberedRun(0, ""), "k")
    assert "share a home folder" in membership.mismatch(pair[0])


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [
        ({"node_rank": 1}, (2, 2), ("127.0.0.1:29500", 1, False)),
        ({"master_addr": "[::1]", "master_port": 7}, (2, 2), ("[::1]:7", 0, True)),
        ({"rdzv_endpoint": "a.b:9", "master_addr": "c", "node_rank": 0}, (2, 2), ("a.b:9", 0, True)),
        ({"rdzv_endpoint": "a", "rdzv_backend": "c10d", "node_rank": 5}, (1, 2), ("a:29400", None, None)),
        ({"rdzv_endpoint": "a:1", "rdzv_conf": "is_host=1, read_timeout=9"}, (1, 2), ("a:1", None, True)),
        ({"rdzv_endpoint": "localhost:0", "rdzv_backend": "c10d"}, (1, 4), None),
        ({"rdzv_endpoint": "a:1"}, (1, 1), None),
        ({"master_port": 7}, (1, 4), None),
    ],
)
def test_flags_mean_what_they_do_to_torchrun(given, nodes, expected):
    settings = read_rendezvous(given, nodes)
    assert (settings and (settings.endpoint, settings.rank, settings.is_host)) == expected


def test_any_text_is_read_or_refused():
    rng = Random(0)
    pieces = [*"[]:.,=-% \0é٣0a", "::", "65536", "a" * 64, "join_timeout=", "is_host=", "1e999", "nan"]
    for _ in range(3000):
        flag = rng.choice(["rdzv_endpoint", "master_addr", "local_addr", "rdzv_conf", "rdzv_backend"])
        text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        with suppress(UsageError):
            settings = read_rendezvous({"node_rank": 1, flag: text}, (2, 2))
            assert settings.host.encode("idna")
            assert 0 < settings.port < 2**16
            assert settings.join_timeout >= 0


def test_a_late_node_that_never_reaches_the_first_is_turned_away_alone():
    terms = JobTerms(1, "x", 1, 2)
    membership, host, late = Membership(terms, 0, 0), node("a", terms, is_host=True, attempts=1), node("b", terms)
    formed = []
    for now in range(20):
        is_broken = formed and len(formed[-1].members) == 2
        for one in (host, late):
            membership.hear(replace(one, done_with=len(formed) - (not is_broken)), now)
        formed += filter(None, [membership.next_generation(now)])
    assert [len(one.members) for one in formed] == [2, 2, 1]
    assert "cannot reach a" in membership.mismatch(late)
    assert not membership.mismatch(host)
    assert not membership.verdict()
