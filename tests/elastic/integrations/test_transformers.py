"""`elastic.attach` with transformers' Trainer. A script's first start may be the run that the later ones must equal."""

import json
from collections import Counter

import pytest

from tests.elastic import mortal

pytestmark = pytest.mark.services

COMMON = """
import hashlib, os, time
from pathlib import Path
import torch
from torch.utils.data import default_collate
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from covey import elastic
from mortal import die_once, report, stop_job

torch.set_num_threads(1)

def sample(number):
    tokens = (number + torch.arange(6)) % 8
    return {"input_ids": tokens, "labels": tokens, "number": number}

class Recording(Trainer):
    def compute_loss(self, model, inputs, *rest, **options):
        numbers = inputs.pop("number").tolist()
        if model.training:
            with open("seen", "a") as file:
                file.write("".join(f"{number} " for number in numbers))
        return super().compute_loss(model, inputs, *rest, **options)

def trainer_of(folder, data, callbacks=(), **options):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=8, n_positions=6, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        folder, use_cpu=True, learning_rate=0.03, disable_tqdm=True, remove_unused_columns=False, **options
    )
    held_out = [sample(number) for number in range(4)]
    return Recording(GPT2LMHeadModel(config), arguments, default_collate, data, held_out, callbacks=list(callbacks))
"""

KILLED = """
class Faults(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        if state.global_step == 8:
            die_once("epoch")
    def on_substep_end(self, args, state, control, **_):
        if state.global_step in (6, 9):
            die_once("accumulating", state.global_step)
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 13 and args.process_index and not Path("hung").exists():
            Path("hung").touch()
            time.sleep(999)
    def on_evaluate(self, args, state, control, **_):
        if state.global_step in (12, 15):
            die_once("evaluating", state.global_step)
    def on_save(self, args, state, control, **_):
        if state.global_step == 9:  # the best before has to outlast this kill
            torch.distributed.barrier()
            assert state.best_global_step == 9 and Path("attached/checkpoint-6").exists()
            die_once("saved")
    def on_train_end(self, *_, **__):
        die_once("end")

class Counting(TrainerCallback):
    def __init__(self):
        self.steps = []
    def on_step_end(self, args, state, control, **_):
        self.steps += [state.global_step] * (state.global_step > 3)

def train(folder, attach):
    counting = Counting()
    callbacks = [EarlyStoppingCallback(5, early_stopping_threshold=9), counting, *[Faults()] * attach]
    trainer = trainer_of(
        folder, [sample(number) for number in range(27)], callbacks,
        per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=9, logging_steps=2,
        eval_strategy="steps", eval_steps=3, save_steps=3, load_best_model_at_end=True,
        restore_callback_states_from_checkpoint=True, save_total_limit=1 if attach else None,
    )
    if attach:
        elastic.attach(trainer, save_every=1)
    trainer.train(resume_from_checkpoint=attach and "plain/checkpoint-3")
    assert counting.steps == list(range(4, 19))
    weights = b"".join(one.numpy().tobytes() for one in trainer.model.state_dict().values())
    names = ("step", "epoch", "loss", "eval_loss", "learning_rate")
    history = [{name: row[name] for name in names if name in row} for row in trainer.state.log_history]
    return [hashlib.sha256(weights).hexdigest(), trainer.state.global_step, history]

if not Path("deaths/plain").exists():
    errors = []
    for options in ({"auto_find_batch_size": True}, {}):
        refused = trainer_of("refused", [], **options)
        refused.is_deepspeed_enabled = not options
        try:
            elastic.attach(refused)
        except Exception as error:
            errors.append(str(error))
    Path(f"plain-{os.environ['RANK']}").write_text(repr([train("plain", attach=False), errors]))
    torch.distributed.barrier()
    die_once("plain")
    torch.distributed.barrier()
plain, errors = eval(Path("plain-0").read_text())
report(plain=plain, errors=errors, attached=train("attached", attach=True))
"""


def test_a_killed_trainer_ends_as_a_plain_one_does(covey):
    """It begins at a checkpoint of the plain one's, in mid-epoch, stops early, and loads its best model."""
    (report, _), said = mortal.launch(covey, COMMON + KILLED, "--out", "out", "--hang-timeout=4s", workers=2)
    assert "in on_step_begin" in said  # the stack of the rank that hung
    assert len(list(covey.folder.glob("deaths/*"))) == 8
    (weights, steps, history), (plain_weights, _, plain_history) = report["attached"], report["plain"]
    assert (weights, steps) == (plain_weights, 18)
    # The Trainer's own checkpoint lacks the loss since its last log.
    assert [row for row in history if row["step"] > 4] == [row for row in plain_history if row["step"] > 4]
    losses = [row["eval_loss"] for row in history if "eval_loss" in row]
    assert losses[-1] < losses[0] / 3
    assert len(list(covey.folder.glob("attached/checkpoint-*/optimizer.pt"))) == 1
    logged = map(json.loads, (covey.folder / "out/metrics.jsonl").read_text().splitlines())
    assert [row["eval_loss"] for row in logged if "eval_loss" in row] == pytest.approx(losses[1:])
    assert "auto_find_batch_size" in report["errors"][0]
    assert "DeepSpeed" in report["errors"][1]


RESIZED = """
class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 17 and args.world_size == 1:
            stop_job()

data = [sample(number) for number in range(48)]
trainer = trainer_of(
    "own", data, [Stop()], per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=3,
    logging_steps=1, save_strategy="no",
)
elastic.attach(trainer, save_every=1)
trainer.train()
report(history=trainer.state.log_history[:-1], epoch=trainer.state.epoch)
"""


def test_more_workers_finish_the_epoch_and_the_schedule(covey):
    assert "goes on from step 17" in mortal.launch_and_stop(covey, COMMON + RESIZED, "--out", "out")
    (report, _), _ = mortal.launch(covey, COMMON + RESIZED, "--out", "out", "--resume", workers=2, dies=False)
    assert Counter((covey.folder / "seen").read_text().split()) == {str(number): 3 for number in range(48)}
    history = report["history"]
    assert [row["step"] for row in history] == list(range(1, 17 + 4 + 6 + 1))
    assert report["epoch"] == 3
    for row in history:  # each rate is that of the start of its step
        assert row["learning_rate"] == pytest.approx(0.03 * (1 - row["epoch"] / 3), abs=0.003)
    assert history[-1]["loss"] < history[0]["loss"] / 3


STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(20))

class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step in (2, 4, 8):
            die_once(state.global_step)

def train(attach):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    trainer = trainer_of("own", Stream(), [Faults()] * attach, max_steps=14, **options)
    if attach:
        elastic.attach(trainer, save_every=1)
    trainer.train()
    return trainer.evaluate()["eval_loss"]

if not Path("deaths/plain").exists():
    Path(f"plain-{os.environ['RANK']}").write_text(repr(train(attach=False)))
    torch.distributed.barrier()
    die_once("plain")
    torch.distributed.barrier()
report(plain=eval(Path("plain-0").read_text()), attached=train(attach=True))
"""


def test_a_stream_goes_on_where_it_was(covey):
    script = (COMMON + STREAM).replace("GPT2Config(", "GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, ")
    (report, _), _ = mortal.launch(covey, script, workers=2)
    assert len(list(covey.folder.glob("deaths/*"))) == 4
    assert report["attached"] == report["plain"] < 0.7  # from 2.1


SHRUNK = """
class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 8 and args.world_size == 2:
            stop_job()

data = [sample(number) for number in range(48)]
trainer = trainer_of(
    "own", data, [Stop()], per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=3,
    logging_steps=1, save_strategy="no",
)
elastic.attach(trainer, save_every=1)
trainer.train()
history, loss = trainer.state.log_history[:-1], trainer.evaluate()["eval_loss"]
if not Path("deaths/evaluated").exists():
    Path("loss").write_text(repr(loss))
die_once("evaluated")
trainer.save_model("model")
try:
    trainer.train()
except Exception as error:
    report(history=history, loss=loss, error=str(error))
"""


def test_fewer_workers_finish_the_schedule_and_a_kill_after_it_costs_nothing(covey):
    assert "goes on from step 8" in mortal.launch_and_stop(covey, COMMON + SHRUNK, "--out", "out", "--nproc-per-node=2")
    (report,), _ = mortal.launch(covey, COMMON + SHRUNK, "--out", "out", "--resume")
    assert Counter((covey.folder / "seen").read_text().split()) == {str(number): 3 for number in range(48)}
    history = report["history"]
    assert [row["step"] for row in history] == list(range(1, 8 + 8 + 12 + 1))
    for row in history:  # each rate is that of the start of its step
        assert row["learning_rate"] == pytest.approx(0.03 * (1 - row["epoch"] / 3), abs=0.002)
    assert report["loss"] == float((covey.folder / "loss").read_text()) < history[0]["loss"] / 3
    assert (covey.folder / "model/model.safetensors").exists()
    logged = map(json.loads, (covey.folder / "out/metrics.jsonl").read_text().splitlines())
    assert [row["eval_loss"] for row in logged if "eval_loss" in row] == pytest.approx([report["loss"]])
    assert "only once" in report["error"]
