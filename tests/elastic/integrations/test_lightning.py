"""`elastic.attach` with Lightning's Trainer. A script's first start may be the run that the later ones must equal."""

import json
from collections import Counter

import pytest

from tests.cluster import SHORT_TIMEOUTS
from tests.elastic import mortal
from tests.elastic.launcher.test_nodes import join, launch
from tests.processes import wait_until

pytestmark = pytest.mark.services

COMMON = """
import copy, hashlib, os
from pathlib import Path
import torch, torchmetrics
from torch.utils.data import DataLoader, TensorDataset
from covey import elastic
from mortal import die_once, report, stop_job

torch.set_num_threads(1)

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.05), torch.nn.Linear(8, 1))
        self.count, self.history = torchmetrics.SumMetric(), []
        self.hook_calls, self.outputs = 0, []

    def on_fit_start(self):
        torch.nn.init.zeros_(self.net[2].weight)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history
        self.hook_calls += 1

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]

    def training_step(self, batch, index):
        numbers, x, y = batch
        with open("seen", "a") as file:
            file.write("".join(f"{number} " for number in numbers.tolist()))
        loss = torch.nn.functional.mse_loss(self.net(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.count.update(len(x))
        self.outputs.append({"loss": loss})
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", torch.nn.functional.mse_loss(self.net(batch[1]), batch[2]), sync_dist=True)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        row = [self.global_step, self.count.compute(), metrics["loss"], metrics.get("val_loss", -1)]
        row += [sum(one["loss"].item() for one in self.outputs), self.hook_calls]
        self.outputs.clear()
        self.history.append(list(map(float, row)))
        self.count.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]

def fit(length, callbacks, attach, ckpt_path=None, **options):
    torch.manual_seed(0)
    x = torch.randn(length, 3)
    data = TensorDataset(torch.arange(length), x, x @ torch.tensor([[1.0], [-2.0], [3.0]]))
    trainer = L.Trainer(
        accelerator="cpu", strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]), callbacks=callbacks,
        accumulate_grad_batches=2, enable_progress_bar=False, enable_model_summary=False, log_every_n_steps=1,
        logger=L.loggers.CSVLogger("attached" if attach else "plain"), **options
    )
    if attach:
        elastic.attach(trainer, save_every=1)
    net = Net()
    trainer.fit(net, DataLoader(data, 2, shuffle=True), DataLoader(data, length), ckpt_path=ckpt_path)
    return trainer, net
"""

KILLED = """
class Faults(L.Callback):
    def on_train_epoch_start(self, trainer, net):
        if trainer.current_epoch == 2:
            die_once("epoch")
    def on_train_batch_end(self, trainer, net, outputs, batch, index):
        if (trainer.current_epoch, index) in ((1, 0), (1, 4), (2, 3), (2, 6)):
            die_once("batch", trainer.current_epoch, index)
    def on_validation_end(self, trainer, net):
        if trainer.current_epoch == 3:
            die_once("validating")

class Steering(L.Callback):
    def on_train_start(self, trainer, net):
        self.average = copy.deepcopy(net.net)
    def on_train_epoch_start(self, trainer, net):
        if trainer.current_epoch == 1:
            net.net[1].eval()
    def on_train_batch_end(self, trainer, net, *_):
        self.average[0].bias.data.lerp_(net.net[0].bias.data, 0.1)

class BestFaults(L.callbacks.ModelCheckpoint):
    def on_train_epoch_end(self, trainer, net):
        before = list(self.best_k_models)
        super().on_train_epoch_end(trainer, net)
        if "attached" in self.dirpath and trainer.current_epoch == 2:
            trainer.strategy.barrier()
            assert set(before) - set(self.best_k_models) and all(map(os.path.exists, before))
            die_once("best")

def train(attach, ckpt_path=None):
    steering = Steering()
    best = BestFaults(monitor="val_loss", save_top_k=2)
    each = L.callbacks.ModelCheckpoint(f"each-{attach}", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    stopping = L.callbacks.EarlyStopping("val_loss", min_delta=99, patience=4)
    trainer, net = fit(28, [best, each, stopping, steering, *[Faults()] * attach], attach, ckpt_path, max_epochs=9)
    if attach:
        die_once("end")
    weights = b"".join(one.numpy().tobytes() for one in [*net.state_dict().values(), steering.average[0].bias.data])
    history = list(net.history)
    kept = sorted(os.listdir(best.dirpath))
    assert kept == sorted(Path(path).name for path in best.best_k_models)
    trainer.validate(dataloaders=DataLoader([(0, torch.ones(3), torch.ones(1))]), ckpt_path="best", verbose=False)
    return [hashlib.sha256(weights).hexdigest(), history, kept, Path(best.best_model_path).name]

assert L.utilities.rank_zero_only.rank == int(os.environ["RANK"])
if not Path("deaths/plain").exists():
    try:
        fit(2, [L.callbacks.StochasticWeightAveraging(0.1)], attach=True)
    except Exception as error:
        Path(f"plain-{os.environ['RANK']}").write_text(repr([train(attach=False), str(error)]))
    torch.distributed.barrier()
    die_once("plain")
    torch.distributed.barrier()
plain, error = eval(Path("plain-0").read_text())
report(plain=plain, error=error, attached=train(attach=True))
"""


def test_a_killed_trainer_ends_as_a_plain_one_does(covey):
    """It stops early, keeps its two best checkpoints, and has the same metrics for each epoch."""
    script = "import lightning.pytorch as L" + COMMON + KILLED
    (report, _), said = mortal.launch(covey, script, "--out", "out", workers=2)
    assert "each worker" not in said  # all imports were done ahead
    assert len(list(covey.folder.glob("deaths/*"))) == 9
    (weights, history, *files), (plain_weights, plain_history, *plain_files) = report["attached"], report["plain"]
    assert (weights, files) == (plain_weights, plain_files)
    assert history == [pytest.approx(row) for row in plain_history]
    assert [row[:2] for row in history] == [[4 * epoch, 28] for epoch in range(1, 6)]
    assert history[-1][2] < history[0][2] / 5
    logged = map(json.loads, (covey.folder / "out/metrics.jsonl").read_text().splitlines())
    assert [row["loss"] for row in logged if "loss" in row] == pytest.approx([row[2] for row in history])
    assert "StochasticWeightAveraging" in report["error"]


RESIZED = """
class Stop(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 17 and trainer.world_size == 1:
            stop_job()

def configure_optimizers(net):
    optimizer, steps = torch.optim.Adam(net.parameters(), 0.1), net.trainer.estimated_stepping_batches
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps / 2)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

Net.configure_optimizers, Net.on_fit_start = configure_optimizers, lambda net: None
if not Path("deaths/plain").exists():
    fit(48, [L.callbacks.ModelCheckpoint(".", "early", every_n_train_steps=5)], attach=False, max_steps=5)
    die_once("plain")
trainer, net = fit(48, [Stop()], attach=True, ckpt_path="early.ckpt", max_epochs=3, enable_checkpointing=False)
report(history=net.history, rate=trainer.optimizers[0].param_groups[0]["lr"])
"""


def test_an_own_checkpoint_and_more_workers_each_finish_their_epoch(covey):
    script = "import pytorch_lightning as L" + COMMON + RESIZED
    assert "goes on from step 17" in mortal.launch_and_stop(covey, script, "--out", "out")
    (report, _), _ = mortal.launch(covey, script, "--out", "out", "--resume", workers=2, dies=False)
    assert Counter((covey.folder / "seen").read_text().split()) == {str(number): 3 for number in range(48)}
    history = report["history"]
    assert [row[0] for row in history] == [12, 17 + 4, 17 + 4 + 6]
    assert report["rate"] == pytest.approx(0.05)  # the end of the schedule
    assert history[-1][3] < 0.5  # from 14


SHRUNK = """
class Faults(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 14 and trainer.world_size == 2:
            stop_job()

class Mortal(L.callbacks.ModelCheckpoint):
    def on_train_epoch_end(self, trainer, net):
        super().on_train_epoch_end(trainer, net)
        if trainer.current_epoch == 0:
            die_once("checkpoint")

def refusal(lacks=None, **options):
    trainer = L.Trainer(accelerator="cpu", **options)
    vars(trainer.fit_loop).pop(lacks, None)
    try:
        elastic.attach(trainer)
    except Exception as error:
        return str(error)

errors = [refusal("_data_fetcher"), refusal(strategy="ddp", devices=3)]
Path("own").mkdir(exist_ok=True)
torch.save({"covey": "run other at step 99."}, "own/taken.ckpt")
fixed = [L.callbacks.ModelCheckpoint("own", "taken", "step", mode="max", save_on_train_epoch_end=True)]
fixed.append(Mortal("own", "newest", save_last=True, save_on_train_epoch_end=True))
# As under Hydra, or with a tracker's run in its name, this folder is new at each start. Its best is the first.
first = L.callbacks.ModelCheckpoint(f"start-{os.getpid()}", monitor="epoch", save_on_train_epoch_end=True)
trainer, net = fit(48, [Faults(), first, *fixed], attach=True, max_epochs=3)
die_once("fitted")
report(history=net.history, errors=errors, first=first.best_model_path)
"""


def test_fewer_workers_finish_the_epoch_and_checkpoints_keep_their_names(covey):
    import torch

    script = "import pytorch_lightning as L" + COMMON + SHRUNK
    assert "goes on from step 14" in mortal.launch_and_stop(covey, script, "--out", "out", "--nproc-per-node=2")
    (report,), _ = mortal.launch(covey, script, "--out", "out", "--resume")
    assert len(list(covey.folder.glob("deaths/*"))) == 2
    seen = Counter((covey.folder / "seen").read_text().split())
    assert sorted(seen.values()) == [3] * 40 + [4] * 8  # one step was done twice
    assert [row[0] for row in report["history"]] == [6, 12, 14 + 8]
    assert report["history"][-1][3] < 1  # from 14
    steps = {path.stem: torch.load(path).get("global_step") for path in covey.folder.glob("own/*")}
    assert steps == {"taken": None, "taken-v1": 22, "newest": 22, "last": 22}
    assert torch.load(report["first"])["epoch"] == 0
    assert "has no fit_loop._data_fetcher" in report["errors"][0]
    assert "would not train on them" in report["errors"][1]


MANUAL = """
class Manual(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.body, self.head = torch.nn.Linear(3, 4).requires_grad_(False), torch.nn.Linear(4, 1)
        self.losses = []

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True)
            self.trainer.optimizers[1].add_param_group({"params": self.body.bias, "lr": 0.05})

    def training_step(self, x, index):
        if self.is_mortal:
            with open("seen", "a") as file:
                file.write("batch ")
        head, body = self.optimizers(use_pl_optimizer=False)
        loss = (self.head(self.body(x)) - x[:, :1]).square().mean()
        self.manual_backward(loss)
        self.losses.append(loss.item())
        for optimizer in (head, body) if index % 3 == 2 else (head,):
            optimizer.step()
            optimizer.zero_grad()
        if self.is_mortal and (self.current_epoch, index) in ((1, 1), (2, 4)):
            die_once("batch", index)

    def configure_optimizers(self):
        return [torch.optim.SGD(part, 0.1) for part in (self.head.parameters(), [self.body.weight])]

def train(attach):
    torch.manual_seed(0)
    net, trainer = Manual(), L.Trainer(accelerator="cpu", max_epochs=4, barebones=True)
    net.is_mortal = attach
    if attach:
        elastic.attach(trainer, save_every=1)
    trainer.fit(net, DataLoader(torch.randn(48, 3), 8))
    return net.losses

if not Path("plain").exists():
    Path("plain").write_text(repr(train(attach=False)))
report(plain=eval(Path("plain").read_text()), attached=train(attach=True))
"""


def test_raw_optimisers_are_saved_with_their_gradients_and_what_a_hook_has_unfrozen(covey):
    (report,), _ = mortal.launch(covey, "import lightning.pytorch as L" + COMMON + MANUAL)
    assert report["attached"] == report["plain"]
    assert report["plain"][-1] < report["plain"][0] / 10
    assert len((covey.folder / "seen").read_text().split()) == 4 * 6 + 2


NODES = """
import itertools, os, time
from pathlib import Path
import lightning as L, torch
from covey import elastic

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.worlds = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, x):
        self.worlds.append(self.trainer.world_size)
        if self.worlds.count(2) == 30:
            Path(FOLDER, "grown").touch()
        self.trainer.should_stop = 2 in self.worlds and self.worlds[-5:] == [1] * 5
        time.sleep(0.03)
        return (self.weight - x - self.global_rank).square().mean()

    def on_train_batch_end(self, *_):
        if self.worlds[-25:] == [2] * 25:
            assert abs(self.weight.item() - 1.5) < 0.01

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)

data = torch.utils.data.DataLoader(torch.ones(16))
if os.environ["WORLD_SIZE"] == "2":
    try:
        L.Trainer(devices=1, num_nodes=1, max_steps=1, barebones=True).fit(Line(), data)
    except Exception as error:
        print(error)
# LightningCLI passes on these defaults.
model, trainer = Line(), L.Trainer(devices="auto", num_nodes=1, strategy="auto", max_epochs=-1, barebones=True)
elastic.attach(trainer, save_every=1)
trainer.fit(model, data)
assert len(model.worlds) == trainer.global_step
print(f"ends at {model.weight.item():.1f} after {[size for size, _ in itertools.groupby(model.worlds)]}")
"""


def test_a_node_joins_and_the_first_is_lost_with_the_arguments_of_lightning_cli(covey, cluster):
    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a")
    job = launch(cluster, "--nnodes=1:2", covey.write("train.py", f"FOLDER = {str(covey.folder)!r}" + NODES))
    wait_until(lambda: (cluster.job(job)["training"] or {}).get("step"), 90)
    join(cluster, "b")
    wait_until((covey.folder / "grown").exists, 90)
    cluster.kill(cluster.nodes["a"])
    cluster("wait", job)
    log = cluster.job_log(job)
    assert "ends at 1.0 after [1, 2, 1]" in log
    assert "would train on 1, apart from the others" in log


SHARDED = """
from torch.distributed.fsdp import fully_shard

class Sharded(Net):
    def configure_model(self):
        for part in (self.net[0], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_fit_start(self):
        pass

    def on_train_batch_end(self, outputs, batch, index):
        if self.is_mortal and (self.current_epoch, index) in ((1, 0), (2, 3)):
            die_once("batch", index)

def train(attach):
    torch.manual_seed(0)
    x = torch.randn(24, 3)
    data = TensorDataset(torch.arange(24), x, x @ torch.tensor([[1.0], [-2.0], [3.0]]))
    best = L.callbacks.ModelCheckpoint(f"best-{attach}", monitor="val_loss")
    trainer = L.Trainer(
        accelerator="cpu", strategy=L.strategies.ModelParallelStrategy(2, 1), max_epochs=3, callbacks=[best],
        logger=False, enable_progress_bar=False, enable_model_summary=False,
    )
    if attach:
        elastic.attach(trainer, save_every=1)
    net = Sharded()
    net.is_mortal = attach
    trainer.fit(net, DataLoader(data, 2, shuffle=True), DataLoader(data, 24))
    return [[one.full_tensor().tolist() for one in net.state_dict().values()], net.history, os.listdir(best.dirpath)]

if not Path("deaths/plain").exists():
    Path(f"plain-{os.environ['RANK']}").write_text(repr(train(attach=False)))
    torch.distributed.barrier()
    die_once("plain")
    torch.distributed.barrier()
report(plain=eval(Path("plain-0").read_text()), attached=train(attach=True))
"""


def test_a_killed_trainer_with_fsdp2_ends_as_a_plain_one_does(covey):
    script = "import lightning.pytorch as L" + COMMON + SHARDED
    (report, _), _ = mortal.launch(covey, script, "--max-restarts=3", workers=2)
    assert len(list(covey.folder.glob("deaths/*"))) == 3
    (weights, history, files), (plain_weights, plain_history, plain_files) = report["attached"], report["plain"]
    assert (weights, files) == (plain_weights, plain_files)
    assert history == [pytest.approx(row) for row in plain_history]
    assert history[-1][2] < history[0][2] / 3
