"""Scripts that know nothing of Covey, or even of a cluster, on two nodes."""

import re

import pytest

from tests.elastic.launcher.test_nodes import join

pytestmark = pytest.mark.services

TRAINER = """
    import os, signal
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Mortal(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if (state.global_step, args.process_index, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (25, 1, "0"):
                os.kill(os.getpid(), signal.SIGKILL)

    def points(slope):
        return [{"x": x, "labels": slope * x} for x in torch.linspace(-1, 1, 64)[:, None]]

    model = Line(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    # The weight passes 2 on its way to 3, so the best checkpoint is an early one.
    arguments = TrainingArguments(
        "out", max_steps=60, optim="sgd", learning_rate=0.1, lr_scheduler_type="constant", max_grad_norm=0,
        eval_strategy="steps", eval_steps=10, save_steps=10, save_total_limit=2, load_best_model_at_end=True,
        report_to="none", disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=points(3), eval_dataset=points(2.2), callbacks=[Mortal()])
    last = get_last_checkpoint("out") if os.path.isdir("out") else None
    trainer.train(resume_from_checkpoint=last)
    print(f"one of {arguments.world_size}, from {last}, has {model.weight.item()}")
"""

LIGHTNING = """
    import lightning, torch

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, x):
            return (self.weight - x - self.global_rank).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    defaults = {"devices": "auto", "num_nodes": 1}  # which LightningCLI passes on
    model, trainer = Line(), lightning.Trainer(**defaults, max_steps=20, logger=False, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(64)))
    print(f"rank {trainer.global_rank} of {trainer.world_size} has {model.weight.item():.3f}")
"""

BEST = """
    import os, torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        torch.save(os.environ["COVEY_ATTEMPT"], "best.pt")
    dist.barrier()
    print(f"rank {dist.get_rank()} has loaded", torch.load("best.pt"))
    dist.barrier()
"""
RETRYING = ("--replicas=2", "--retries=1", "--restart-job-on-worker-restart")


def test_a_trainer_resumes_and_loads_its_best_model_on_every_node(covey, cluster):
    join(cluster.start_server(), "a", "b")
    done = cluster("launch", "--nnodes=2", "--max-restarts=1", "--out=out", covey.write("train.py", TRAINER))
    first, second = re.findall(r"one of 2, from out/checkpoint-20, has (\S+)", done.stdout + done.stderr)
    assert first == second
    assert float(first) == pytest.approx(2.2, abs=0.2)
    assert sorted(path.name for path in (covey.folder / "out/work/out").iterdir()) == ["checkpoint-20", "checkpoint-60"]
    assert not (covey.folder / "out/replicas").exists()


def test_the_replicas_of_a_lightning_script_train_one_model(covey, cluster):
    cluster.start_server().start_nodes(2, "--accept=custom")
    done = cluster("submit", "--replicas=2", covey.write("train.py", LIGHTNING))
    for rank in range(2):
        assert f"rank {rank} of 2 has 1.500" in done.stdout + done.stderr


def test_a_trainers_replicas_go_on_after_a_retry_and_all_end_with_its_best_model(covey, cluster):
    cluster.start_server().start_nodes(2, "--accept=custom", "--cpu=1")
    script = TRAINER.replace('"TORCHELASTIC_RESTART_COUNT"]) == (25, 1, "0")', '"COVEY_ATTEMPT"]) == (15, 1, "1")')
    done = cluster("submit", *RETRYING, covey.write("train.py", script))
    said = done.stdout + done.stderr
    first, second = re.findall(r"one of 2, from out/checkpoint-10, has (\S+)", said)
    assert "Could not locate the best model" in said  # so they were on two nodes
    assert first == second
    assert float(first) == pytest.approx(2.2, abs=0.2)


def test_a_replica_never_loads_an_old_copy_of_what_another_has_written_anew(covey, cluster):
    cluster.start_server().start_nodes(2, "--accept=custom", "--cpu=1")
    done = cluster("submit", *RETRYING, covey.write("train.py", BEST), status=1)
    said = done.stdout + done.stderr
    assert "rank 0 wrote best.pt, but it is not here" in said
    assert "rank 0 has written best.pt anew, and this node has an older copy" in said
    assert "rank 1 has loaded" not in said
