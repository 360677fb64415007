"""Growing embeddings in a State, through killed workers, resizes and lost nodes."""

import re
import shutil
from pathlib import Path

import pytest

from tests.conftest import Command
from tests.elastic import mortal
from tests.elastic.launcher.rendezvous.test_per_node import KEY, ended, nodes  # noqa: F401

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("tables")]

SOURCE = Path(__file__).with_name("tables.py").read_text()
STORED = Path(__file__).parents[2] / "stored/elastic-2-tables"


def prepared(command):
    """Write the script and what it needs. Return the words that run it."""
    from covey import elastic
    from tests.elastic.sharded.tables import IDS

    table = elastic.GrowingEmbedding(2)
    table(IDS[:3])
    command.write("mortal.py", mortal.SOURCE)
    table.export(command.folder / "frozen.safetensors")
    return [command.write("tables.py", SOURCE), command.folder]


@pytest.fixture(scope="module")
def unbroken_tables(tmp_path_factory):
    from covey import elastic

    command = Command(tmp_path_factory.mktemp("tables"))
    command("launch", "--nproc-per-node=2", "--max-restarts=0", "--out=out", *prepared(command))
    return elastic.load(command.folder / "out")


def assert_as_torch_would(saved):
    import torch

    from tests.elastic.sharded.tables import BATCH, IDS, PLACES, STAGES, STEPS, TARGETS, Net

    plain = Net(torch.nn.Embedding.from_pretrained(Net().table(IDS).detach(), freeze=False))
    optimizers = torch.optim.SGD(plain.head.parameters(), 0.05), torch.optim.Adagrad([plain.table.weight], eps=1e-3)
    losses = []
    for step in range(STAGES * STEPS):
        share = slice(step % STEPS * BATCH, (step % STEPS + 1) * BATCH)
        optimizers[1].param_groups[0]["lr"] = 0.2 * 0.5 ** (step // STEPS)
        plain.zero_grad()
        losses.append((plain(PLACES[share]) - TARGETS[share]).square().mean())
        losses[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
    assert sum(losses[-5:]) < sum(losses[:5]) / 5
    seen = PLACES[: STEPS * BATCH].unique()
    seen, rows = seen[IDS[seen].argsort()], saved["model"]["table.rows"]
    assert rows["ids"].equal(IDS[seen])
    torch.testing.assert_close(rows["weight"], plain.table.weight[seen], atol=1e-5, rtol=0)
    torch.testing.assert_close(rows["sum"], optimizers[1].state[plain.table.weight]["sum"][seen], atol=1e-5, rtol=1e-5)


def test_killed_it_ends_with_the_bytes_of_an_unbroken_run(covey, unbroken_tables):
    import torch

    from covey import elastic

    assert_as_torch_would(unbroken_tables)
    passing = unbroken_tables["passing"]["rows"]
    assert 10 < len(passing["ids"].unique()) < len(passing["ids"]) < 100  # of 300 keys

    (covey.folder / "deaths").mkdir()
    done = covey("launch", "--nproc-per-node=2", "--max-restarts=6", "--out=out", *prepared(covey))
    assert re.findall(r"from step (\d+)", done.stderr) == ["4", "18", "24", "36", "40", "48"]
    torch.testing.assert_close(elastic.load(covey.folder / "out"), unbroken_tables, atol=0, rtol=0)


def test_resized_from_3_to_2_to_4_with_a_node_lost_it_ends_within_rounding(nodes, unbroken_tables):  # noqa: F811
    import torch

    from covey import elastic

    def start(rank, workers=1):
        flags = (f"--nproc-per-node={workers}", "--rdzv-conf=last_call_timeout=0", "--grace=0.5", "--out=out")
        return nodes.ranked("abcd"[rank], rank, *flags, *script, count="2:3", env=KEY)

    script = prepared(Command(nodes.folder))
    for step, world in ((0, 3), (21, 2), (38, 4)):
        (nodes.folder / f"gate-{step}").write_text(str(world))
    job = [start(rank) for rank in range(3)]
    assert "held at 21\n" in iter(job[2].stdout.readline, "")
    job[2].kill()
    job[2].wait()
    assert "held at 38\n" in iter(job[0].stdout.readline, "")
    job[2] = start(2, workers=2)
    said = [ended(command)[1] for command in job]
    assert re.search(r"starting 3 workers.*starting 2 workers.*starting 4 workers", said[0], re.DOTALL)
    steps = re.findall(r"starting [24] workers.* from step (\d+)", said[0])[-2:]
    assert steps in (["20", "38"], ["18", "38"]), said[0]  # the node may be lost before its last part has been copied
    saved = elastic.load(nodes.folder / "a/out")
    assert_as_torch_would(saved)
    torch.testing.assert_close(saved, unbroken_tables, atol=1e-4, rtol=1e-5)


# The stored checkpoint is of the last attempt of this script on two workers, with `lr=0.25` and four steps.
ALONE = """
    import os, torch, torch.distributed as dist
    from covey import elastic
    from covey.core.errors import UsageError

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("gloo")
    options = [{"dim": 3}, {"optimizer": "adam"}, {}, {}, {}][attempt]
    table = elastic.GrowingEmbedding(**{"dim": 2, "optimizer": "sgd", "lr": 0.125, "init_std": 0} | options)
    stray = elastic.GrowingEmbedding(2)
    try:
        state = elastic.State(table=table, save_every=100)
        for step in state.steps(8) if attempt in (2, 3) else ():
            (table if attempt == 3 else stray)(torch.arange(3)).sum().backward()
            if attempt == 3:
                break  # before the update, so the step does not count
            stray.step()
    except UsageError as error:
        print(error, flush=True)
    if attempt < 4:
        print("step", getattr(globals().get("state"), "step", None), flush=True)
        dist.barrier()
        os._exit(3)
    for step in range(state.step, 6):
        table(torch.tensor([-(2**63), step, 2**63 - 1])).sum().backward()
        table.step()
        assert state.step == step + 1
    state.save()
    dist.destroy_process_group()
"""


def test_a_stored_table_goes_on_alone_with_a_new_rate_and_what_does_not_fit_is_refused(covey):
    from covey import elastic

    assert elastic.load(STORED)["table"]["rows"]["weight"][:, 0].tolist() == [-1, -0.25, -0.25, -0.25, -0.25, -1]
    shutil.copytree(STORED, covey.folder / "out")
    script = covey.write("alone.py", ALONE)
    said = covey("launch", "--max-restarts=4", "--out=out", "--resume", "--force", script).stdout
    assert "table.rows has dim=2 in the checkpoint, and dim=3 in the script" in said
    assert "table.rows has optimizer='sgd' in the checkpoint, and optimizer='adam' in the script" in said
    assert "trains a table that elastic.State was not given" in said
    assert re.findall(r"^step (.*)", said, re.MULTILINE)[3] == "4"
    rows = elastic.load(covey.folder / "out")["table"]["rows"]
    assert rows["ids"].tolist() == [-(2**63), *range(6), 2**63 - 1]
    assert rows["weight"][:, 1].tolist() == [-1.25, -0.25, -0.25, -0.25, -0.25, -0.125, -0.125, -1.25]
    table = elastic.GrowingEmbedding(2, optimizer="sgd")
    table.load_state_dict(elastic.load(covey.folder / "out")["table"])
    assert table(rows["ids"]).equal(rows["weight"])


# Each attempt but the last dies, in a phase in which saves have to go on or have to wait.
PHASES = """
    import copy, os, torch, torch.distributed as dist
    from covey import elastic
    from covey.core.errors import UsageError
    from covey.elastic.training.loop import updates
    import mortal

    dist.init_process_group("gloo")
    updates._MOST_PIECES = 5
    ids = torch.arange(50)
    table = elastic.GrowingEmbedding(1, optimizer="sgd", lr=1, init_std=0)
    sparse = torch.nn.Embedding.from_pretrained(torch.zeros(50, 1), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(sparse.parameters(), 1)
    table.step()  # as a table has to, if it steps less often than the optimiser
    objects = {"best": table.state_dict(), "table": table, "sparse": sparse, "optimizer": optimizer, "kept": None}
    state = elastic.State(**objects, save_every=1)
    try:
        for step in state.steps(30):
            if step in (3, 7):
                mortal.die_once(step)
            (table(ids) + sparse(ids)).sum().backward()
            if step not in (5, 6, 7):  # whose sparse gradients add up, and cannot be saved
                optimizer.step()
                optimizer.zero_grad()
            if step < 3:
                table.zero_grad()
            elif step < 10:
                table.step()
            if step == 4:
                state.best = copy.deepcopy(table.state_dict())
                state.kept = [copy.deepcopy(state.best)]
    except UsageError as error:
        table.zero_grad()
        seen = [table(ids).unique().tolist(), sparse.weight.unique().tolist()]
        for saved in (state.best, *state.kept):
            table.load_state_dict(saved)
            seen.append(table(ids).unique().tolist())
        mortal.report(seen=seen, step=step, error=str(error))
    dist.barrier()
    os._exit(0)
"""


def test_saves_wait_only_for_gradients_and_copies_of_a_table_are_restored(covey):
    reports, said = mortal.launch(covey, PHASES, workers=2)
    assert re.findall(r"from step (\d+)", said) == ["3", "5"]
    assert len(reports) == 2
    for report in reports:
        assert report["seen"] == [[-7], [-16], [-2], [-2]]
        assert report["step"] == 15
        assert "has had unused gradients for 5 steps" in report["error"]


TRAINER = """
    import torch, transformers
    from covey import elastic
    from covey.core.errors import UsageError
    import mortal

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table, self.head = elastic.GrowingEmbedding(4, lr=0.2), torch.nn.Linear(4, 1)

        def forward(self, ids, labels):
            return {"loss": (self.head(self.table(ids))[:, 0] - labels).square().mean()}

    class TableStep(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.table.step()
            if state.global_step == 27 and args.output_dir == "attached":
                mortal.die_once(27)

    def trainer_of(folder, **options):
        options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.02}
        args = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
        return transformers.Trainer(Net(), args, train_dataset=data, callbacks=[TableStep()])

    data = [{"ids": number % 20 << 40, "labels": number % 20 / 10} for number in range(160)]
    try:
        elastic.attach(trainer_of("refused"))
    except UsageError as error:
        refusal = str(error)
    losses = []
    for folder in ("plain", "attached"):
        trainer = trainer_of(folder, save_strategy="no")
        if folder == "attached":
            elastic.attach(trainer, save_every=5)
        trainer.train()
        losses.append(trainer.model.eval()(**torch.utils.data.default_collate(data))["loss"].item())
    mortal.report(losses=losses, refusal=refusal)
"""


def test_a_killed_trainer_with_a_table_ends_as_a_plain_one_does(covey):
    (report,), said = mortal.launch(covey, TRAINER)
    assert "from step 25" in said
    assert report["losses"][0] == report["losses"][1] < 1e-3
    assert 'save_strategy="no"' in report["refusal"]
