from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.errors import CoveyError
from covey.core.values import codec
from covey.federated import Result, RoundFailed, SecureAggregation, Sum
from covey.federated.aggregate import limbs
from covey.federated.aggregate.layout import Layout
from covey.federated.exchange.sending import CallSender
from covey.federated.secure import client as stages
from covey.federated.secure import graph, shamir
from covey.federated.secure.encoding import Encoding, Scale, Widths
from covey.federated.secure.server import SecureExchange
from covey.federated.transforms.validation import Refused
from tests.federated.apps import gather_once, run_server
from tests.federated.strategies.test_strategies import fit

STAGES = ["Advertise", "Share", "Mask", "Reveal"]


def own(client):
    client.state["calls"] = client.state.get("calls", 0) + 1
    return Result({"w": np.full(5, float(client.index))}, client.index + 1, {"calls": client.state["calls"]})


def mean_of(clients):
    return np.average(clients, weights=np.add(clients, 1))


def intercept(monkeypatch, stage, change):
    """`change(perform, client)` stands in for the stage."""
    perform = getattr(stages, stage).perform

    def changed(self, inner, client, basis):
        return change(lambda step=self: perform(step, inner, client, basis), client)

    monkeypatch.setattr(getattr(stages, stage), "perform", changed)


def drop(monkeypatch, stage, clients):
    def dropping(perform, client):
        if client.index in clients and client.round == 1:
            raise Refused("is gone")
        return perform()

    intercept(monkeypatch, stage, dropping)


@given(
    st.binary(min_size=32, max_size=32), st.lists(st.integers(0, 10**9), min_size=2, max_size=9, unique=True), st.data()
)
def test_enough_shares_give_the_secret_and_fewer_do_not(secret, holders, data):
    needed = data.draw(st.integers(2, len(holders)))
    shares = data.draw(st.permutations(list(zip(holders, shamir.split(secret, holders, needed), strict=True))))
    assert shamir.combine(dict(shares[:needed])) == secret
    assert shamir.combine(dict(shares[: needed - 1])) != secret


@given(st.lists(st.floats(-1e70, 1e70).filter(lambda x: x == 0 or abs(x) > 1e-50), min_size=1))
def test_limbs_add_exactly(numbers):
    assert limbs.join(limbs.split(numbers).sum(axis=0)) == [sum(map(limbs.Fraction, numbers))]


@pytest.mark.parametrize("size", [2, 64, 65, 1000, 10_000])
def test_the_graph_is_mutual_and_sparse_for_large_cohorts(size):
    circles = graph.circles(range(size), None, np.random.default_rng(0))
    (holders,) = set(map(len, circles.values()))
    assert holders == size if size <= 64 else 40 < holders < min(size, 120)
    assert size != 1000 or holders == 1 + 76
    assert all(0 in circles[peer] for peer in circles[0])


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.lists(st.floats(-1000, 1000), min_size=3, max_size=3), st.floats(0.01, 100_000)),
        min_size=2,
        max_size=6,
    )
)
@pytest.mark.services
def test_values_up_to_1000_and_weights_up_to_100000_come_out_within_the_tolerance(results):
    def task(client):
        values, weight = results[client.index]
        return Result(np.array(values), weight, {"first": values[0]})

    values, weights = zip(*results, strict=True)
    mean = gather_once(task, count=len(results), secure=True)
    np.testing.assert_allclose(mean.value, np.average(values, 0, weights), atol=1e-5, rtol=0)
    assert mean.metrics == {"first": pytest.approx(np.average(values, 0, weights)[0], abs=1e-9)}
    total = gather_once(task, count=len(results), secure=True, aggregate=Sum())
    np.testing.assert_allclose(total.value, np.sum(values, 0), atol=1e-5, rtol=0)


@pytest.mark.parametrize("aggregate", [fed.Mean(), Sum()], ids=repr)
def test_every_kind_of_value_comes_out_as_it_does_in_the_clear(aggregate):
    def task(client):
        i = client.index
        value = {
            "half": np.full(2, i / 2, ml_dtypes.bfloat16),
            "fortran": np.arange(6, dtype=np.float32).reshape(2, 3).copy("F" if i else "C"),
            "nested": [np.array(10**6 + i), (True, i), None, np.zeros((0, 2))],
        }
        return Result(
            dict(sorted(value.items(), reverse=i == 2)), 3, {"auc": np.nan if i else 0.5, "i": i, "word": "text"}
        )

    hidden, clear = (gather_once(task, count=5, secure=secure, aggregate=aggregate) for secure in (True, False))
    assert codec.digest(hidden.value) == codec.digest(clear.value)
    # The one AUC would be that client's own.
    assert (hidden.metrics, hidden.metrics_by_client) == (pytest.approx({"auc": np.nan, "i": 2}, nan_ok=True), {})


def test_the_clients_own_epsilons_are_never_averaged():
    def task(client):
        return Result(np.ones(2), 10 - client.index, {"epsilon": 1.0 + client.index})

    assert gather_once(task, count=3).metrics == {"epsilon": 3}
    hidden = gather_once(task, count=3, secure=True).metrics
    assert hidden == pytest.approx({"epsilon": np.nan, "mean_epsilon": 52 / 27}, nan_ok=True)


def test_a_client_without_data_spoils_no_metric():
    assert gather_once(
        lambda client: own(client) if client.index else Result({"w": np.ones(5)}, 0), secure=True
    ).metrics == {"calls": 1}


def test_a_graph_that_has_fallen_apart_is_not_unmasked(monkeypatch):
    monkeypatch.setattr(
        graph, "circles", lambda *_: {i: sorted((i + step) % 10 for step in (-1, 0, 1)) for i in range(10)}
    )
    drop(monkeypatch, "Mask", [0, 3])
    intercept(monkeypatch, "Reveal", lambda perform, client: pytest.fail("a share was asked for"))
    with pytest.raises(RoundFailed, match="cut some clients off"):
        gather_once(own, count=10, secure=True)


def test_a_round_that_failed_is_asked_afresh_on_resume(tmp_path):
    weights = {1: 1, 2: 0}

    def server(run, task):
        for _ in run.rounds(2):
            run.log(mean=run.gather(task.bind(), secure=True).value)

    def task(client):
        return Result(2.0, weights[client.round])

    with pytest.raises(RoundFailed, match="weight above 0"):
        run_server(server, task, out=tmp_path)
    weights[2] = 1
    assert run_server(server, task, out=tmp_path, resume=True).metrics[-1] == {"round": 2, "mean": 2}


def test_qfedavg_keeps_its_weights_in_range_as_the_loss_falls():
    def halve(client, model, seed):
        return Result({"w": model["w"] / 2}, metrics={"loss": 0.7**client.round})

    outcome = fit(fed.QFedAvg(client_lr=1, q=5), halve, rounds=20, count=2, secure=True)
    assert outcome.metrics[-1]["loss"] == pytest.approx(0.7**20)


def test_a_sum_of_integers_is_exact_or_stops_the_run():
    def task(client, factor):
        return Result(np.array([2**60 - 1, -(2**60)]) * (factor if client.index == 3 else 1))

    assert gather_once(task, 1, secure=True, aggregate=Sum()).value.tolist() == [4 * (2**60 - 1), -4 * 2**60]
    with pytest.raises(CoveyError, match=r"client 3 has an integer .* too large for a sum in 64 bits"):
        gather_once(task, 7, secure=True, aggregate=Sum())
    with pytest.raises(CoveyError, match="too large to add up"):
        gather_once(lambda client: Result(1e281), secure=True)


@pytest.mark.parametrize("cohort", [2, 1000])
@pytest.mark.parametrize("weighted", [True, False])
def test_a_small_result_shows_nothing_of_its_size(cohort, weighted):
    scale, layout = Scale.of(SecureAggregation(), cohort, weighted, None), Layout(np.zeros(4096))
    assert {scale.widths_for(Result(np.full(4096, 10.0**power)), layout) for power in range(-25, 26)} == {(4, 1)}


def test_the_deadline_holds_for_each_stage(monkeypatch):
    deadlines, tally = [], CallSender.tally
    monkeypatch.setattr(CallSender, "tally", lambda self, asked: deadlines.append(asked.deadline) or tally(self, asked))
    gather_once(own, secure=True, deadline=77)
    assert deadlines == [77] * len(STAGES)


@pytest.mark.parametrize("size", [3, 5000], ids=["small", "large"])
@pytest.mark.parametrize("aggregate", [fed.Mean(), Sum()], ids=repr)
@pytest.mark.parametrize(
    ("value", "weight"), [(1200.5, 1), (1, 250_000), (3e9, 4e12), (1e250, 1e15), (1e-12, 1), (0.1, 1e-9), (1e-200, 7)]
)
def test_no_client_is_left_out_for_the_size_of_its_values_or_weight(size, aggregate, value, weight):
    def task(client):
        row = np.linspace(-1, 2, size) * value / (1 + 999 * client.index)
        return Result({"w": row, "steps": np.full(size, 10**9)}, weight / (1 + client.index))

    hidden, clear = (gather_once(task, count=3, secure=secure, aggregate=aggregate) for secure in (True, False))
    assert hidden.clients == [0, 1, 2]
    np.testing.assert_allclose(hidden.value["w"], clear.value["w"], rtol=1e-12, atol=1e-5 * min(value, 1))
    assert (hidden.value["steps"] == clear.value["steps"]).all()


@given(
    st.lists(st.tuples(st.floats(-1e280, 1e280), st.floats(1e-30, 1e15)), min_size=2, max_size=5),
    st.sampled_from([5, 1000, 10**6]),
    st.sampled_from([1, 4]),
)
def test_a_mean_of_any_floats_is_within_the_tolerance(results, cohort, small_words):
    scale, layout = Scale(cohort, True, 1e8, 1e-5, small_words), Layout(0.0)
    results = [Result(value, weight, {}) for value, weight in results]
    widths = Widths(*map(max, *(scale.widths_for(result, layout) for result in results)))
    encoding = Encoding(scale, layout, [], widths)
    vectors = [encoding.encode(result) for result in results]
    assert max(abs(int(word)) for vector in vectors for word in vector) * cohort < 2**63
    mean = encoding.decode(sum(vectors), encoding.total(sum(vectors)).weight)
    values, weights = [result.value for result in results], [result.weight for result in results]
    largest = max(map(abs, values))
    slack = 1e-5 * min(largest, 1) + 1e-14 * largest + 1e-280
    assert mean == pytest.approx(np.average(values, weights=weights), abs=slack, rel=0)


@pytest.mark.parametrize(("factor", "words"), [(1, 1), (1e9, 2), (1e-9, 2)])
def test_a_model_takes_more_than_a_word_a_value_only_if_it_must(monkeypatch, factor, words):
    sent = []
    intercept(monkeypatch, "Mask", lambda perform, client: sent.append(result := perform()) or result)
    # The variances are far out of range, but they are few.
    gather_once(lambda client: Result({"w": np.full(50_000, factor), "var": np.full(9, 1e12)}, 500), secure=True)
    assert len(sent[0].value) == pytest.approx(words * 50_000, abs=100)


def test_a_huge_metric_costs_nobody_its_place():
    gathered = gather_once(lambda client: Result(1.0, 1, {"loss": 10.0 ** (30 * client.index)}), secure=True)
    assert (gathered.clients, gathered.metrics) == ([0, 1, 2, 3], pytest.approx({"loss": np.nan}, nan_ok=True))


@pytest.mark.parametrize("like", [None, {"w": np.zeros(5)}], ids=["majority", "like"])
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Result({"w": np.full(5, np.nan)}), "sent NaN in 'w'"),
        (Result({"w": np.ones(2)}), "sent 'w' with shape (2,), expected (5,)"),
    ],
)
def test_a_malformed_result_fails_that_client_by_name(bad, words, like):
    gathered = gather_once(lambda client: bad if client.index == 1 else own(client), secure=True, like=like)
    assert words in gathered.failures[1]
    assert gathered.value["w"] == pytest.approx(mean_of([0, 2, 3]))


def test_another_range_can_be_asked_for_and_weights_of_zero_give_no_mean():
    wide = SecureAggregation(max_value=1e6, max_weight=10)
    assert gather_once(lambda client: Result(5e5), secure=wide).value == 5e5
    with pytest.raises(RoundFailed, match=r"only 0 of its clients .* Do the clients have data"):
        gather_once(lambda client: Result(0.1, 0), secure=True)


@pytest.mark.parametrize(("count", "neighbours"), [(9, None), (16, 10)], ids=["full", "sparse"])
@pytest.mark.parametrize(
    "gone", [{"Advertise": [0, 4]}, {"Share": [0, 4]}, {"Mask": [0, 4]}, {"Reveal": [0, 4]}, "all"]
)
def test_clients_may_drop_out_at_every_stage(monkeypatch, gone, count, neighbours):
    gone = {stage: [2 * at] for at, stage in enumerate(STAGES)} if gone == "all" else gone
    for stage, clients in gone.items():
        drop(monkeypatch, stage, clients)
    rounds = []

    def server(run, own):
        rounds.extend(run.gather(own.bind(), secure=SecureAggregation(neighbours=neighbours)) for _ in run.rounds(2))

    run_server(server, own, clients=count)
    lost = [client for stage, clients in gone.items() if stage != "Reveal" for client in clients]
    summed = [client for client in range(count) if client not in lost]
    assert (rounds[0].clients, rounds[0].failures) == (summed, dict.fromkeys(lost, "is gone"))
    assert rounds[0].value["w"] == pytest.approx(mean_of(summed))
    # Only those in the sum have had their state advanced.
    calls = [1 if client in lost else 2 for client in range(count)]
    assert rounds[1].metrics["calls"] == pytest.approx(np.average(calls, weights=range(1, count + 1)))


def test_a_large_cohort_on_workers():
    gathered = gather_once(own, count=70, workers=2, secure=True)
    assert gathered.value["w"] == pytest.approx(mean_of(range(70)))


@pytest.mark.parametrize("stage", STAGES)
def test_below_a_majority_nothing_is_unmasked(monkeypatch, stage):
    drop(monkeypatch, stage, [0, 1, 2])
    with pytest.raises(RoundFailed, match="succeeded on 2 of 5 clients, and the minimum is 3"):
        gather_once(own, count=5, secure=True)


def some_have_data(client, holders):
    return Result(0.25 if client.index < holders else 0.0, 10 * (client.index < holders))


@pytest.mark.parametrize("aggregate", [fed.Mean(), Sum()], ids=repr)
@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({}, 3),
        ({"clients": range(6)}, 3),
        ({"min_clients": 4}, 4),
        ({"min_clients": 1}, 2),
        ({"min_clients": 6, "secure": SecureAggregation(min_contributors=1)}, 2),
        ({"min_clients": 2, "secure": SecureAggregation(neighbours=2)}, 2),
    ],
)
def test_a_sum_is_opened_only_if_enough_clients_have_a_weight(monkeypatch, aggregate, options, needed):
    options = {"count": 6, "secure": True, "aggregate": aggregate, **options}
    assert gather_once(some_have_data, needed, **options).value == 0.25 * (1 if aggregate.weighted else needed)
    intercept(monkeypatch, "Share", lambda perform, client: pytest.fail("the exchange went on"))
    with pytest.raises(RoundFailed, match=f"only {needed - 1} of .* weight above 0, and the minimum is {needed}"):
        gather_once(some_have_data, needed - 1, **options)


@pytest.mark.parametrize("stage", STAGES[:3])
@pytest.mark.parametrize("server_counts", [True, False])
def test_a_drop_out_cannot_leave_one_contributor_in_the_sum(monkeypatch, stage, server_counts):
    drop(monkeypatch, stage, [0])
    revealed = []
    intercept(monkeypatch, "Reveal", lambda perform, client: revealed.append(result := perform()) or result)
    if not server_counts:
        monkeypatch.setattr(SecureExchange, "_check_contributors", lambda self, left: None)
    with pytest.raises(RoundFailed, match="stays closed" if server_counts else "will not help to open a sum"):
        gather_once(some_have_data, 2, count=5, secure=True, min_clients=2)
    assert not revealed


def test_a_resume_counts_the_contributors_again(monkeypatch, tmp_path):
    def server(run, task):
        for _ in run.rounds(1):
            run.gather(task.bind(2), secure=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SecureExchange, "_mask", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_server(server, some_have_data, out=tmp_path)
    drop(monkeypatch, "Advertise", range(4))  # so only the recorded stages can get any further
    drop(monkeypatch, "Mask", [1])
    with pytest.raises(RoundFailed, match="stays closed, since only 1 of"):
        run_server(server, some_have_data, out=tmp_path, resume=True)


def test_clients_do_not_open_a_metric_that_one_alone_has_sent(monkeypatch):
    advertise = SecureExchange._advertise
    monkeypatch.setattr(SecureExchange, "_advertise", lambda self: advertise(self) | {"metrics": ["auc"]})
    with pytest.raises(RoundFailed, match="asked for a metric that it lacks"):
        gather_once(lambda client: Result(1.0, 1, {} if client.index else {"auc": 0.7}), secure=True)


def test_under_privacy_nobody_learns_who_has_no_data(monkeypatch):
    """A round that failed for lack of data would tell of the data, past the noise."""
    adverts = []
    intercept(monkeypatch, "Advertise", lambda perform, client: adverts.append(result := perform()) or result)
    privacy = fed.CentralDP(clip=1, noise_multiplier=1, key=bytes(32))
    gathered = gather_once(some_have_data, 1, secure=True, privacy=privacy, like=0.0, aggregate=Sum())
    assert abs(gathered.value - 0.25) > 0.01
    assert [advert.value["metrics"] for advert in adverts] == [[]] * 4


def test_a_client_never_reveals_both_kinds_of_share(monkeypatch):
    """A server that has heard the seeds' shares goes on to claim that client 3 dropped out."""
    answers = []

    def asked_twice(perform, client):
        first = perform()
        assert perform().value.tobytes() == first.value.tobytes()  # a retry is answered
        client.member = client.member._replace(parcel=b"".join(codec.encode([0, 1, 2])))
        with pytest.raises(Refused) as refusal:
            perform()
        answers.append(str(refusal.value))
        return first

    intercept(monkeypatch, "Reveal", asked_twice)
    gather_once(own, secure=True)
    assert answers[:3] == ["has revealed on other terms already, and will not do so twice"] * 3


def test_a_client_will_not_be_singled_out(monkeypatch):
    def alone(perform, client):
        notes = codec.decode(client.member.parcel)
        client.member = client.member._replace(parcel=b"".join(codec.encode({client.index: notes[client.index]})))
        return perform()

    intercept(monkeypatch, "Mask", alone)
    with pytest.raises(RoundFailed, match="too few neighbours left to hide its update among"):
        gather_once(own, secure=True)


def test_keys_are_bound_to_the_calls_arguments(monkeypatch):
    """Client 0 is given another model than the rest, and a server that hides it gets nothing from that client."""
    fingerprint, given_others = stages.fingerprint, []

    def advertise(perform, client):
        with monkeypatch.context() as patch:
            if client.index == 0:
                patch.setattr(stages, "fingerprint", lambda task, moment, arguments: fingerprint(task, moment, "other"))
                given_others.append(client.index)
            return perform()

    intercept(monkeypatch, "Advertise", advertise)
    assert gather_once(own, secure=True).failures == {0: "has bound its keys to another call"}
    keys = [
        stages.Keys.of(bytes(32), fingerprint("t", moment, args)) for moment, args in [((1,), 1), ((2,), 1), ((1,), 2)]
    ]
    assert len({key for three in keys for key in three}) == 9


@pytest.mark.parametrize(
    ("stage", "spoil", "words"),
    [
        ("Advertise", lambda value: value | {"keys": bytes(96)}, "sent malformed keys"),
        ("Advertise", lambda value: value | {"layout": 7}, "sent malformed keys"),
        ("Advertise", lambda value: value | {"keys": np.frombuffer(value["keys"], np.uint8)}, "sent malformed keys"),
        ("Advertise", lambda value: value | {"metrics": 0}, "sent malformed keys"),
        ("Advertise", lambda value: value | {"widths": [4, 10**9]}, "sent malformed keys"),
        ("Advertise", lambda value: value | {"widths": [4]}, "sent malformed keys"),
        ("Advertise", lambda value: None, "sent malformed keys"),
        ("Share", lambda value: value[1:], "with shape"),
        ("Mask", lambda value: value.astype(float), "with dtype float64"),
    ],
)
def test_a_malformed_message_is_refused_by_name(monkeypatch, stage, spoil, words):
    intercept(
        monkeypatch, stage, lambda perform, client: Result(spoil(perform().value)) if client.index == 1 else perform()
    )
    gathered = gather_once(own, secure=True)
    assert words in gathered.failures[1]
    assert gathered.value["w"] == pytest.approx(mean_of([0, 2, 3]))


@pytest.mark.parametrize(("stage", "words"), [("Mask", "masks did not cancel"), ("Reveal", "do not fit")])
def test_damage_that_cannot_be_traced_fails_the_round(monkeypatch, stage, words):
    def damaged(perform, client):
        result = perform()
        return replace(result, value=result.value + 1) if client.index == 0 else result

    intercept(monkeypatch, stage, damaged)
    with pytest.raises(RoundFailed, match=words):
        gather_once(own, secure=True)


def test_a_masked_update_looks_random(monkeypatch):
    sent = []
    intercept(monkeypatch, "Mask", lambda perform, client: sent.append(result := perform()) or result)
    gather_once(lambda client: Result(np.zeros(50_000)), secure=True)
    assert all(abs(np.unpackbits(result.value.view(np.uint8)).mean() - 0.5) < 0.002 for result in sent)
    assert len(np.unique([result.value for result in sent])) == 4 * len(sent[0].value)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (fed.FedAvg(), {"max_weight": 10}),
        (fed.FedAdam(), {}),
        (fed.FedProx(1), {}),
        (fed.Scaffold(), {"clients": 3}),
        (fed.QFedAvg(client_lr=0.1, q=1), {}),
        (fed.FedAvgM(), {"privacy": fed.CentralDP(clip=1, noise_multiplier=0.001, key=bytes(32))}),
    ],
    ids=repr,
)
def test_strategies_and_privacy_give_the_same_under_masks(strategy, options):
    hidden, clear = (fit(strategy, secure=secure, **options) for secure in (True, False))
    np.testing.assert_allclose(hidden.model["w"], clear.model["w"], atol=0.01 if "privacy" in options else 1e-5)
    assert hidden.metrics[-1] == pytest.approx(clear.metrics[-1])
