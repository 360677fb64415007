"""A small GPT-2 under transformers' Trainer, attached or, with --plain, on its own checkpoints. Rank 0 logs steps."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

from covey import elastic

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--plain", action="store_true")
parser.add_argument("--save-every", type=int, default=50, help="steps, for --plain")
args = parser.parse_args()
VOCABULARY, LENGTH = 64, 16
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
(args.folder / f"{rank}.pid").write_text(str(os.getpid()))
log = (args.folder / "steps.jsonl").open("a", buffering=1)
whole = args.folder / "last-whole-checkpoint"  # since the newest may be half written


class StepLog(TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, float], **___: Any) -> None:
        if not rank:
            print(json.dumps([attempt, state.global_step, self.began, time.monotonic(), logs["loss"]]), file=log)

    def on_save(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        torch.distributed.barrier()
        if not rank:
            draft = whole.with_suffix(".draft")
            draft.write_text(f"{arguments.output_dir}/checkpoint-{state.global_step}")
            draft.replace(whole)


set_seed(0)
sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 2}
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes))
rows = (torch.arange(1024)[:, None] + torch.arange(LENGTH)) % VOCABULARY
arguments = TrainingArguments(
    str(args.folder / "trainer"),
    use_cpu=True,
    max_steps=10**7,
    learning_rate=5e-3,
    logging_steps=1,
    disable_tqdm=True,
    save_strategy="steps" if args.plain else "no",
    save_steps=args.save_every,
    save_total_limit=2,
)
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[StepLog()])
if not args.plain:
    elastic.attach(trainer)
trainer.train(resume_from_checkpoint=whole.read_text() if whole.exists() else None)
