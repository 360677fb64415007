# /// script
# dependencies = ["peft", "torch", "transformers"]
# ///
"""Teach a small language model the style of Python's reference manual, with LoRA. Only the adapter travels.

    covey run . --clients 4

The text comes with Python. Each machine downloads the base model, 350 MB, once; BASE may also name a folder.
"""

import os
from functools import cache
from pydoc_data.topics import topics

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from covey.federated import App, Arrays, Client, FedAvg, Result, Run, get_weights, partition, set_weights

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

app = App()

BASE = "distilbert/distilgpt2"
LENGTH = 64  # tokens in an example


@cache
def manual() -> tuple[list[str], list[str]]:
    """The paragraphs to train on, and some held out to test on. Topics overlap, so repeats are dropped."""
    paragraphs = sorted({part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 200})
    np.random.default_rng(0).shuffle(paragraphs)
    return paragraphs[8:], paragraphs[:8]


def load(client: Client) -> list[str]:
    # YOUR DATA GOES HERE. A site started with `--config data=FILE` finds that path in client.config["data"].
    texts, _ = manual()
    return [texts[row] for row in partition.iid(len(texts), client.count)[client.index]]


@cache
def pretrained() -> tuple[PeftModel, transformers.PreTrainedTokenizerBase]:
    """Loaded once for each worker. Its clients share the frozen base, and each task replaces the adapter."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # fan_in_fan_out is for GPT-2, which stores its matrices transposed.
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
    net = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(BASE), lora)
    return net.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def loss_on(texts: list[str]) -> torch.Tensor:
    net, tokenizer = pretrained()
    batch = tokenizer(texts, max_length=LENGTH, truncation=True, padding=True, return_tensors="pt").to(net.device)
    return net(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss


@app.task
def train(client: Client, adapter: Arrays, lr: float, steps: int) -> Result:
    texts = load(client)
    if not texts:
        return Result(adapter, weight=0)
    net, _ = pretrained()
    set_weights(net, adapter).train()
    optimizer = torch.optim.AdamW([weight for weight in net.parameters() if weight.requires_grad], lr=lr)
    total = 0.0
    for rows in client.rng.integers(len(texts), size=(steps, 2)):
        optimizer.zero_grad()
        # Dropout takes no generator, so it borrows the global one. On a node, that is secret again after the block.
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(int(client.rng.integers(2**32)))
            loss = loss_on([texts[row] for row in rows])
        loss.backward()
        optimizer.step()
        total += loss.item()
    return Result(get_weights(net, trainable=True), weight=len(texts), metrics={"loss": total / steps})


@app.server
def main(run: Run, rounds: int = 3, lr: float = 0.002, steps: int = 4) -> Arrays:
    torch.manual_seed(int(run.rng.integers(2**32)))
    net, _ = pretrained()
    first = get_weights(net, trainable=True)

    @torch.no_grad()
    def held_out_loss(adapter: Arrays) -> float:
        set_weights(net, adapter).eval()
        return loss_on(manual()[1]).item()

    untrained = held_out_loss(first)

    def test(round: int, adapter: Arrays, metrics: dict) -> None:
        run.log(test_loss=held_out_loss(adapter), untrained_loss=untrained)

    return FedAvg().fit(run, train, first, rounds=rounds, args={"lr": lr, "steps": steps}, on_round=test)
