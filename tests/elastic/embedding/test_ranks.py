"""Tables that are spread over real processes."""

import json
import re

import pytest

from tests.elastic.mortal import launch

pytestmark = pytest.mark.services

START = """
import copy, io, time
import torch
import torch.distributed as dist
from covey import elastic
from mortal import report

early = elastic.GrowingEmbedding(2)  # before there is a process group
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
IDS = torch.tensor([0, -1, -2**63, 2**63 - 1, *(number << 32 for number in range(1, 97))])

def refusal(call):
    try:
        call()
    except Exception as error:
        return str(error)
"""

TRAINING = """
class Model(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = table, torch.nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.table(ids).sum(1)).squeeze(1)

def batches(steps):
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):  # in some steps a rank has no samples
        places = (torch.rand(2 if step % 5 == 4 else 14, 2, generator=generator) ** 3 * 100).long()
        yield places, (places % 2).sum(1).float()

found = {}
for name, kind in (("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad), ("adam", torch.optim.SparseAdam)):
    model = Model(elastic.GrowingEmbedding(4, optimizer=name, lr=0.1))
    first = model.table(IDS).detach()
    plain = Model(torch.nn.Embedding.from_pretrained(first.clone(), freeze=False, sparse=True))
    shared = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=name == "adam")
    dense = torch.optim.SGD([*model.parameters(), *plain.head.parameters()], 0.02)
    sparse = kind(plain.table.parameters(), 0.1)
    for places, labels in batches(25):
        dense.zero_grad(), sparse.zero_grad()
        (plain(places) - labels).square().mean().backward()
        for ours, wanted in zip(places[rank::world].tensor_split(2), labels[rank::world].tensor_split(2)):
            ((shared(IDS[ours]) - wanted).square().sum() * world / len(labels)).backward()
        model.table.step(), dense.step(), sparse.step()
    with torch.no_grad():
        rows = model.table(IDS)
    found[name] = [(rows - plain.table.weight).abs().max().item(), (rows - first).abs().max().item()]

model = Model(elastic.GrowingEmbedding(4, optimizer="sgd", lr=0.5))
first = model.table(IDS).detach()
plain = Model(torch.nn.Embedding.from_pretrained(first.clone(), freeze=False))
shared = torch.nn.parallel.DistributedDataParallel(model)
dense = torch.optim.SGD([*model.parameters(), *plain.parameters()], 0.5)
for places, labels in batches(10):
    shared(IDS.view(-1, 2)).sum().backward()
    dense.zero_grad()  # which discards that batch
    (plain(places) - labels).square().mean().backward()
    ((shared(IDS[places[rank::world]]) - labels[rank::world]).square().sum() * world / len(labels)).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.6).item()
    assert abs(elastic.clip_grad_norm_(shared, 0.6) - norm) < 1e-4
    dense.step(), model.table.step()
with torch.no_grad():
    rows = model.table(IDS)
found["clipped"] = [(rows - plain.table.weight).abs().max().item(), (rows - first).abs().max().item()]

# Whole numbers add up alike in any order, so that this table has the same bytes at any world size.
table = elastic.GrowingEmbedding(
    4, optimizer="ftrl", l1=0.1, features=["a", "b"], admit_after=2, evict_after=9, candidates=1 << 15
)
generator, counts = torch.Generator().manual_seed(0), []
for step in range(12):
    ids = torch.randint(150_000, (2 if step == 5 else 9000, 2), generator=generator)
    ours = ids[rank::world]
    (table(ours if len(ours) else ids[:1]).sum() * world * bool(len(ours))).backward()
    table.step()
    counts.append(table.count())
twin = copy.deepcopy(table)
twin(IDS.view(-1, 2)[rank::world]).sum().backward()
twin.step()
dist.destroy_process_group()
table.export(f"table-{world}.safetensors")
if rank == world - 1:
    found["loaded"] = elastic.GrowingEmbedding.load(f"table-{world}.safetensors").count()
report(**found, counts=counts, twin=twin.count())
"""

MISTAKES = """
def stepped(table, gradient=1.0):
    (table(IDS) * gradient).sum().backward()
    table.step()

table, other = elastic.GrowingEmbedding(4), elastic.GrowingEmbedding(4)
found = {
    "seed": refusal(lambda: elastic.GrowingEmbedding(4, seed=rank)(IDS)),
    "order": refusal(lambda: (table, other)[rank](IDS)),
    "call": refusal(lambda: table.step() if rank else table.export("never")),
    "mode": refusal(lambda: other.train(not rank)(IDS)),
    "nan": refusal(lambda: stepped(table, torch.nan if rank else 1.0)),
    "save": refusal(lambda: torch.save(torch.nn.Sequential(table).state_dict(), io.BytesIO())),
    "disk": refusal(lambda: table.export("script.py/table")),
    "late": refusal(lambda: (time.sleep(3.2 * rank), stepped(table), stepped(early))),
}
table.lr = 1 + rank
found["lr"] = refusal(table.step)
if not rank:
    found["alone"] = refusal(lambda: table.eval()(IDS))
dist.barrier()
if not rank:
    found["again"] = refusal(table.count)
report(**found)
"""


def test_any_world_size_equals_torch_and_admits_and_evicts_alike(covey):
    (alone,), _ = launch(covey, START + TRAINING, dies=False)
    reports, _ = launch(covey, START + TRAINING, workers=3, dies=False)
    for report in (alone, *reports):
        for optimizer in ("sgd", "adagrad", "adam", "clipped"):
            apart, learned = report[optimizer]
            assert apart < 1e-4 < 0.1 < learned, optimizer
        assert (report["counts"], report["twin"]) == (alone["counts"], alone["twin"])
    assert reports[2]["loaded"] == alone["counts"][-1] != alone["twin"]
    assert alone["counts"][-1] > 1000
    assert (covey.folder / "table-1.safetensors").read_bytes() == (covey.folder / "table-3.safetensors").read_bytes()


def test_ranks_that_are_out_of_step_are_refused_and_one_that_is_late_is_not(covey):
    reports, _ = launch(covey, START + MISTAKES, workers=2, dies=False)
    expected = {
        "seed": "other arguments on rank 1",
        "order": "number 2, and rank 1 number 3",
        "call": "rank 0 is in table.export(), and rank 1 in table.step()",
        "mode": "for training, and rank 1 in a look-up for evaluation",
        "nan": "gradients on rank 1 are NaN",
        "save": "table.export(path) on every rank",
        "disk": "cannot export the table to script.py/table",
        "lr": "1.0 on rank 0, and 2.0 on rank 1",
    }
    for report in reports:
        assert report["late"] is None
        assert all(text in report[name] for name, text in expected.items()), json.dumps(report, indent=1)
    assert "rank 1 waits in another collective" in reports[0]["alone"] == reports[0]["again"]


def test_a_look_up_after_the_other_ranks_have_ended_says_why(covey):
    ending = "report(said=None if rank else refusal(lambda: early.eval()(IDS)))"
    reports, _ = launch(covey, START + ending, workers=2, dies=False)
    assert "rank 1 has ended while rank 0 was in a look-up for evaluation" in reports[0]["said"]
    assert "GrowingEmbedding.load(path)" in reports[0]["said"]


LOOP = """
state = elastic.State(table=early)
for step in state.steps(9):
    early(IDS).sum().backward()
    {step}
    if step == 5:
        break
if not rank and {evaluates}:
    early.eval()(IDS)
{ending}
"""


@pytest.mark.parametrize(
    ("step", "ending", "message"),
    [
        ("early.step()", "", "rank 1 has ended while rank 0 was in a look-up for evaluation"),
        ("early.step()", "state.save()", "rank 1 waits in another collective"),
        ("pass", "", "has ended after a backward pass without table.step()"),
    ],
    ids=["the others end", "the others save", "no step"],
)
def test_a_wrong_script_with_a_state_fails_and_says_why(covey, step, ending, message):
    script = START + LOOP.format(step=step, ending=ending, evaluates=step != "pass")
    _, said = launch(covey, script, workers=1 + (step != "pass"), dies=False, status=1)
    assert message in said


def test_the_hang_watch_ends_a_wait_for_a_rank_that_is_in_no_collective(covey):
    script = START + LOOP.format(step="time.sleep(100 * rank * (step == 3)), early.step()", ending="", evaluates=False)
    _, said = launch(covey, script, "--hang-timeout=2", workers=2, dies=False, status=1)
    assert "the workers hung" in said


GROWING = """
import torch
from covey import elastic

table = elastic.GrowingEmbedding(256)
try:
    for start in range(0, 1_000_000, 1000):
        table(torch.arange(start, start + 1000)).sum().backward()
        table.step()
except MemoryError as error:
    print(error)
"""


def test_a_table_stops_short_of_its_jobs_memory(covey):
    done = covey("submit", "--memory=500M", covey.write("grow.py", GROWING))
    assert re.search(r"takes \d{3}[.\d]*M on this rank, .* within the job's 500M", done.stdout + done.stderr)
