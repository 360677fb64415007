# /// script
# dependencies = ["accelerate", "torch", "transformers==5.27.*"]
# ///
"""Fine-tune DistilGPT2 on a text under transformers' Trainer. `elastic.attach` is all that Covey adds.

    covey launch --nproc-per-node 2 --max-restarts 10 --out run examples/distilgpt2/train.py

The text is Python's language reference, as `help()` has it, unless --text names a file.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from covey import elastic


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--batch-size", type=int, default=4, help="on each worker")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--blocks", type=int, help="train only so many of the last blocks")
    parser.add_argument("--save-every", type=int, help="steps between Covey's saves; by default their cost decides")
    return parser.parse_args()


def samples(tokens: list[int], length: int) -> list[dict[str, torch.Tensor]]:
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    args = options()
    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    if args.blocks:
        model.requires_grad_(False)
        model.transformer.h[-args.blocks :].requires_grad_(True)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    data = samples(tokenizer(text, verbose=False)["input_ids"], args.length)
    held_out = data[::10]
    arguments = TrainingArguments(
        Path(os.environ.get("AIP_CHECKPOINT_DIR", "."), "trainer"),
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=args.batch_size,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        logging_steps=10,
        eval_on_start=True,
        eval_strategy="epoch",
        save_strategy="no",
    )
    training = [sample for number, sample in enumerate(data) if number % 10]
    trainer = Trainer(model, arguments, train_dataset=training, eval_dataset=held_out, processing_class=tokenizer)
    elastic.attach(trainer, save_every=args.save_every)
    trainer.train()
    trainer.save_model(os.environ.get("AIP_MODEL_DIR", "model"))


if __name__ == "__main__":
    main()
