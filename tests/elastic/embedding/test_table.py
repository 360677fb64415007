"""A table in one process, beside torch's own embeddings and plain Python."""

import copy
import io
import os
import resource
from collections import Counter

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import elastic
from covey.core.errors import CoveyError, UsageError

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.services

EDGES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, 2**33, -(2**32)]
IDS = torch.tensor([*EDGES, *np.random.default_rng(0).integers(-(2**63), 2**63, 192)])
TORCHS = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "SparseAdam", "ftrl": "Adagrad"}


def read(table, ids):
    with torch.no_grad():
        return table(ids)


def train(table, ids):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    (table(ids) - 1).square().sum().backward()
    table.step()


def known(table, ids):
    ids = torch.tensor(list(ids), dtype=torch.int64)
    return set(ids[read(table, ids).any(1)].tolist())


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("optimizer", TORCHS)
def test_it_equals_torchs_sparse_embedding(optimizer):
    table = elastic.GrowingEmbedding(5, optimizer=optimizer, seed=3)
    first = elastic.GrowingEmbedding(5, seed=3)(IDS.flip(0)).detach().flip(0)
    plain = torch.nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True)
    theirs = getattr(torch.optim, TORCHS[optimizer])(plain.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(0)
    targets = torch.randn(len(IDS), 5, generator=generator)
    for step in range(60):
        table.lr = theirs.param_groups[0]["lr"] = 0.2 / (1 + step // 20)
        theirs.zero_grad()
        for _ in range(20 if step == 7 else step % 3):  # micro-batches, of which there may be none
            places = torch.randint(len(IDS), (9, 7), generator=generator)
            for vectors in (table(IDS[places]), plain(places)):
                ((vectors - targets[places]).square().sum() / 4).backward()
        table.step()
        theirs.step()
    assert table.count() == len(IDS)
    torch.testing.assert_close(read(table, IDS), plain.weight.detach(), atol=2e-5, rtol=1e-4)
    assert (read(table, IDS) - targets).square().mean() < (first - targets).square().mean() / 2


def test_first_values_are_fixed_by_seed_and_id():
    ids = torch.arange(20_000) << 32
    values = elastic.GrowingEmbedding(3, init_std=0.5)(ids).detach()
    assert len(values.unique(dim=0)) == len(ids)
    assert (values.mean().item(), values.std().item()) == pytest.approx((0, 0.5), abs=0.01)
    assert (torch.corrcoef(values.T) - torch.eye(3)).abs().max() < 0.03
    assert not (elastic.GrowingEmbedding(3, init_std=0.5, seed=1)(ids) == values).any()


def test_ftrl_follows_its_paper_and_zeroes_the_rows_that_hardly_matter():
    lr, l1, l2, lasso, dim = 0.3, 0.02, 0.5, 0.2, 4
    table = elastic.GrowingEmbedding(dim, optimizer="ftrl", lr=lr, l1=l1, l2=l2, group_lasso=lasso)
    targets = torch.randn(20, dim, generator=torch.Generator().manual_seed(0))
    targets[10:] *= 1e-3
    weight, linear, squares = table(IDS[:20]).detach().double(), 0, torch.zeros(20, dim).double()
    for _ in range(30):
        ((table(IDS[:20]) - targets).square().sum() / 2).backward()
        table.step()
        gradient = weight - targets
        linear = linear + gradient - ((squares + gradient**2).sqrt() - squares.sqrt()) / lr * weight
        squares += gradient**2
        soft = -linear.sign() * (linear.abs() - l1).clamp(min=0)
        weight = (
            soft * (1 - lasso * dim**0.5 / soft.norm(dim=1, keepdim=True)).clamp(min=0) / (squares.sqrt() / lr + l2)
        )
    found = read(table, IDS[:20])
    torch.testing.assert_close(found, weight.float(), atol=1e-5, rtol=1e-4)
    assert not found[10:].any()
    assert (found - targets)[:10].abs().mean() < 0.2


@pytest.mark.parametrize(("mode", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_are_pooled_as_by_torch(mode, is_weighted):
    table = elastic.GrowingEmbedding(4, optimizer="sgd", lr=1, mode=mode)
    first = table(IDS[:6, None]).detach()
    plain = torch.nn.EmbeddingBag.from_pretrained(first.clone(), freeze=False, mode=mode)
    places, offsets = torch.tensor([0, 1, 1, 5, 3, 0, 2]), torch.tensor([0, 0, 3, 3, 4, 7])
    weights = [torch.linspace(-1, 2, 7).requires_grad_() if is_weighted else None for _ in range(2)]
    ours, theirs = table(IDS[places], offsets, weights[0]), plain(places, offsets, weights[1])
    torch.testing.assert_close(ours, theirs)
    (ours.exp().sum() + theirs.exp().sum()).backward()
    table.step()
    torch.testing.assert_close(read(table, IDS[:6, None]), first - plain.weight.grad)
    if is_weighted:
        torch.testing.assert_close(weights[0].grad, weights[1].grad)
    for ids, starts, bags in ((IDS[:0], offsets[:2], 2), (IDS[:0], offsets[:0], 0), (IDS[:0].view(3, 0), None, 3)):
        vectors = table(ids, starts)
        vectors.sum().backward()
        assert torch.equal(vectors, torch.zeros(bags, 4))


def test_features_keep_equal_ids_apart():
    table = elastic.GrowingEmbedding(4, features=["user", "item"])
    columns = table(torch.stack([IDS, IDS], 1))
    by_name = table({"item": IDS.view(20, 10), "user": IDS[:3]})
    assert table.count() == len(columns.flatten(0, 1).unique(dim=0)) == 2 * len(IDS)
    assert torch.equal(by_name["item"].flatten(0, 1), columns[:, 1])
    by_name["user"].sum().backward()
    table.step()
    assert (read(table, torch.stack([IDS, IDS], 1)) != columns).any(2).nonzero().tolist() == [[0, 0], [1, 0], [2, 0]]
    assert table({}) == {}

    pooling = elastic.GrowingEmbedding(4, features=["user", "item"], mode="sum")
    pooled = pooling({"user": IDS[:2], "item": IDS[:5]}, {"item": torch.tensor([0, 2])}, {"item": torch.full([5], 2.0)})
    assert torch.equal(pooled["user"], columns[:2, 0])
    torch.testing.assert_close(pooled["item"], 2 * torch.stack([columns[:2, 1].sum(0), columns[2:5, 1].sum(0)]))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from(IDS[:30].tolist()), max_size=12), max_size=40),
    st.integers(1, 4),
    st.none() | st.integers(1, 11),
    st.integers(0, 39),
)
def test_admission_and_eviction_are_exact(steps, admit_after, evict_after, copied_at):
    table = elastic.GrowingEmbedding(2, admit_after=admit_after, evict_after=evict_after)
    counts, last_seen = Counter(), {}
    for step, ids in enumerate(steps):
        table = copy.deepcopy(table) if step == copied_at else table
        train(table, ids)
        counts.update(one for one in ids if one not in last_seen)
        for one in ids:
            if one in last_seen or counts[one] >= admit_after:
                last_seen[one] = step
                del counts[one]
        last_seen = {one: seen for one, seen in last_seen.items() if not evict_after or step - seen < evict_after}
        assert known(table, IDS[:30].tolist()) == set(last_seen)
        assert table.count() == len(last_seen)


def test_a_flood_of_single_sightings_admits_none_and_takes_bounded_memory():
    table = elastic.GrowingEmbedding(2, admit_after=3, candidates=1 << 15, memory="400K")
    for step in range(60):
        train(table, torch.cat([torch.arange(step * 5000, (step + 1) * 5000), torch.tensor([-1 - step // 3])]))
    assert table.count() == 20
    assert len(known(table, range(-20, 0))) == 20


def test_churn_reuses_rows_and_an_id_that_returns_starts_afresh():
    table = elastic.GrowingEmbedding(4, evict_after=3, memory="300K")
    train(table, [-5])
    once = read(table, torch.tensor([-5]))
    for step in range(150):
        train(table, torch.arange(step * 1000, (step + 1) * 1000) << 32)
    assert table.count() == 3000
    assert len(known(table, [one << 32 for one in range(140_000, 150_000)])) == 3000
    train(table, [-5])
    assert torch.equal(read(table, torch.tensor([-5])), once)


def test_evaluation_changes_nothing():
    table = elastic.GrowingEmbedding(4, evict_after=2)
    train(table, IDS[:5])
    version = table.state_dict()["rows"].version
    with torch.inference_mode():
        found = [table(IDS)]
    found += [read(table, IDS), table.eval()(IDS), table.train().requires_grad_(False)(IDS)]
    table.step()
    for vectors in found:
        assert vectors.any(1).tolist() == [True] * 5 + [False] * 195
    assert (table.count(), table.state_dict()["rows"].version) == (5, version)


@pytest.mark.parametrize("how", ["reentrant", "checkpoint", "compile", "scaler"])
def test_torchs_tools_change_nothing(how):
    def trained(how):
        table, scale = elastic.GrowingEmbedding(4, optimizer="sgd", admit_after=2), torch.ones(4, requires_grad=True)
        scaler = torch.amp.GradScaler("cpu", enabled=how == "scaler")

        def loss(scale):
            return (table(IDS[:9]) * scale - 1).square().sum()

        for _ in range(4):
            if how in ("reentrant", "checkpoint"):
                torch.utils.checkpoint.checkpoint(loss, scale, use_reentrant=how == "reentrant").backward()
            else:
                scaler.scale((torch.compile(loss, backend="eager") if how == "compile" else loss)(scale)).backward()
            elastic.clip_grad_norm_(table, 8, scaler=scaler)
            table.step(scaler)
        if how == "scaler":
            scaler.scale(loss(scale) * torch.inf).backward()
            table.step(scaler)
            train_unscaled = elastic.GrowingEmbedding(4)
            with pytest.raises(UsageError, match=r"table.step\(scaler\)"):
                train(train_unscaled, IDS)
            scaler._scale = None  # for the tests after this one
        return read(table, IDS[:9])

    assert trained(None).min() > 0.1
    assert torch.equal(trained(how), trained(None))


@pytest.mark.parametrize("how", ["state_dict", "module", "deepcopy", "copied state_dict"])
def test_a_copy_of_a_model_goes_on_as_the_model_does(how):
    def make():
        return torch.nn.Sequential(elastic.GrowingEmbedding(4, optimizer="adam", admit_after=2, evict_after=4))

    model, twin, file = make(), make(), io.BytesIO()
    for step in range(8):
        train(model[0], IDS[step * 10 :][:25])
    model[0].lr = 0.01
    if how == "deepcopy":
        twin = copy.deepcopy(model)
    elif how == "copied state_dict":
        twin.load_state_dict(copy.deepcopy(model.state_dict()))
    else:
        torch.save(model if how == "module" else model.state_dict(), file)
        file.seek(0)
        loaded = torch.load(file, weights_only=how != "module")
        twin = loaded if how == "module" else twin
        twin.load_state_dict(twin.state_dict() if how == "module" else loaded)
    for one in (model, twin):
        for step in range(8, 11):
            train(one[0], IDS[step * 10 :][:25])
    assert 0 < twin[0].count() == model[0].count()
    assert torch.equal(read(twin, IDS), read(model, IDS))
    assert twin.double()(IDS).dtype == torch.float64


@pytest.mark.parametrize("who", ["optimizer", "model", "table"])
def test_zero_grad_discards_a_batch_and_nothing_else(who):
    def trained(has_extras):
        torch.manual_seed(0)
        table = elastic.GrowingEmbedding(4, optimizer="sgd", admit_after=2)
        model = torch.nn.Sequential(torch.nn.Sequential(table), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        stranger = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.01)
        discarder = {"optimizer": optimizer, "model": model, "table": table}[who]
        for _ in range(5):
            if has_extras:
                model(IDS[:20]).sum().backward()
                stranger.step()
                discarder.zero_grad()
                model[1].zero_grad()
            loss = (model(IDS[:9]) - 1).square().sum()
            if has_extras:
                table.zero_grad()  # between the forward pass and the backward one
            loss.backward()
            stranger.zero_grad()
            optimizer.step()
            optimizer.zero_grad()  # before the table's step
            model.zero_grad()
            table.step()
        return read(table, IDS[:20])

    assert trained(False)[:9].abs().mean() > 0.02
    assert torch.equal(trained(True), trained(False))


def test_a_zero_grad_that_always_comes_before_the_step_is_refused():
    model = torch.nn.Sequential(elastic.GrowingEmbedding(4))

    def train_wrongly():
        for _ in range(32):
            model(IDS).sum().backward()
            model.zero_grad()
            model[0].step()

    with pytest.raises(UsageError, match=r"call table.step\(\) before zero_grad"):
        train_wrongly()
    with pytest.raises(UsageError, match="the model itself"):
        elastic.clip_grad_norm_(torch.nn.Linear(1, 1).parameters(), 1)


def test_a_forgotten_step_is_refused(tmp_path):
    model = torch.nn.Sequential(elastic.GrowingEmbedding(4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(IDS).sum().backward()
    optimizer.step()
    with pytest.raises(UsageError, match=r"exported after a backward pass without table.step\(\)"):
        model[0].export(tmp_path / "table")
    model(IDS).sum().backward()
    with pytest.raises(UsageError, match=r"SGD has stepped twice without table.step\(\)"):
        optimizer.step()
    model[0].step()
    model.eval()(IDS).sum().backward()
    with pytest.raises(UsageError, match=r"evaluation mode.*model.train\(\)"):
        model[0].step()
    with pytest.raises(UsageError, match="cannot be averaged"):
        torch.optim.swa_utils.AveragedModel(model)
    with pytest.raises(UsageError, match="shared memory"):
        model.share_memory()


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, 1e30])
def test_gradients_that_are_not_finite_never_reach_the_rows(bad):
    table = elastic.GrowingEmbedding(4)
    vectors = table(IDS)
    (vectors[3] * bad + vectors).sum().backward()
    with pytest.raises(CoveyError, match="NaN, infinite"):
        table.step()
    table.step()
    assert torch.equal(read(table, IDS), vectors)


def test_a_full_table_says_so_and_stays_whole(monkeypatch):
    table = elastic.GrowingEmbedding(16, memory="1M")
    train(table, IDS)
    for count in (7_000, 100_000):
        with pytest.raises(CoveyError, match=r"past its limit of 1M.*evict_after"):
            table(torch.arange(count))
    train(table, IDS)
    assert table.count() == len(IDS)
    monkeypatch.setattr("covey.core.linux.spare_memory", lambda: 200 << 20)
    with pytest.raises(CoveyError, match="with 200M of memory left"):
        elastic.GrowingEmbedding(16)(IDS)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_cannot_mistake_the_rows_for_zeros():
    table = elastic.GrowingEmbedding(4)
    train(table, IDS)
    child = os.fork()
    if not child:
        try:
            table(IDS)
        except UsageError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, [IDS.int()], "torch.int64, not torch.int32"),
        ({}, [IDS.float()], "torch.int64, not torch.float32"),
        ({}, [[1, 2]], "torch.int64, not list"),
        ({}, [IDS, torch.tensor([0])], 'mode="sum"'),
        ({}, [{"user": IDS}], r"features=\['user'\]"),
        ({"features": ["a", "b"]}, [{"c": IDS}], "no feature 'c'"),
        ({"features": ["a", "b"]}, [IDS], "last dimension is 2"),
        ({"features": ["a"], "mode": "sum"}, [{"a": IDS}, torch.tensor([0])], "offsets must be a dict"),
        ({"mode": "sum"}, [IDS], "come with offsets"),
        ({"mode": "sum"}, [IDS, torch.tensor([1])], "begin with 0"),
        ({"mode": "sum"}, [IDS, torch.tensor([0, 201])], "at most 200"),
        ({"mode": "sum"}, [IDS[None], None, torch.ones(3)], "with the shape of ids"),
        ({"mode": "mean"}, [IDS[None], None, torch.ones(1, 200)], 'need mode="sum"'),
        ({"mode": "max"}, [], "mode must be"),
        ({"optimizer": torch.optim.Adam}, [], "optimizer must be one of"),
        ({"momentum": 0.9}, [], "no option momentum"),
        ({"optimizer": "adam", "betas": (0.9, 1)}, [], "betas"),
        ({"lr": float("nan")}, [], "lr must be"),
        ({"evict_after": 0}, [], "evict_after must be"),
        ({"features": "user"}, [], "list of distinct names"),
        ({"memory": "much"}, [], "not a size"),
    ],
)
def test_bad_arguments_are_refused(options, arguments, message):
    with pytest.raises(UsageError, match=message):
        elastic.GrowingEmbedding(4, **options)(*arguments)


def test_under_a_limit_on_addresses_it_leaves_room_and_says_when_it_is_full():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20), before[1]))
    try:
        table = elastic.GrowingEmbedding(1000)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    train(table, IDS)
    with pytest.raises(CoveyError, match=r"cannot grow past [\d,]+ rows.*ulimit"):
        table(torch.arange(11_000))
