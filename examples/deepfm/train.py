# /// script
# dependencies = ["numpy", "safetensors", "torch"]
# ///
"""Train DeepFM to predict clicks or likes, on workers that may come and go.

    covey launch --nproc-per-node 2 examples/deepfm/train.py ml-latest-small

DATA is one or more files or folders, plain or gzipped, of one of these kinds:

  MovieLens  ratings.csv, ratings.dat or u.data, from https://grouplens.org/datasets/movielens/. A rating of 4 or
             more is a like. Genres are used if movies.csv or movies.dat lies beside it.
  Criteo     A label, 13 counts and 26 categories, any but the label empty: with tabs and no header, or under the
             header label,I1..I13,C1..C26.

The files are read as a stream, so they may be of any size, and a restart goes on from the row that was next. Ids are
used as they are: there is no vocabulary and no hashing into buckets. A random fifth of the first five million rows is
held out, and the last line printed is their AUC.

If AIP_MODEL_DIR is set, the model is saved there: linear.safetensors and factors.safetensors, which
`elastic.GrowingEmbedding.load` opens, and model.safetensors with the MLP.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import clicks
import delimited
import network
import numpy as np
import stream
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

from covey import elastic


def fit(model: network.DeepFM, rows: stream.ClickStream, device: torch.device, args: argparse.Namespace) -> None:
    shared = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), args.lr, weight_decay=args.weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=args.epochs)

    state = elastic.State(model=shared, optimizer=optimizer, scheduler=scheduler)  # The tables are in the model.
    losses = []  # The latest of this rank's share.
    for batch in state.batches(rows, args.batch_size, args.epochs, seed=args.seed, collate_fn=stream.collate):
        ids, labels = (tensor.to(device) for tensor in batch.data)
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(shared(ids), labels)
        (loss * batch.scale).backward()
        optimizer.step()
        model.linear.step()
        model.factors.step()
        losses = [*losses[-99:], loss.item()]
        if batch.ends_epoch:
            scheduler.step()
        if batch.ends_epoch or (batch.step + 1) % 2000 == 0:
            count = model.factors.count()  # Every rank has to make each call of a table.
            if dist.get_rank() == 0:
                print(f"epoch {batch.epoch + 1}: step {batch.step + 1}, loss {np.mean(losses):.4f}, {count:,} ids")


@torch.no_grad()
def evaluate(model: network.DeepFM, rows: stream.ClickStream, device: torch.device) -> float:
    """Every rank runs this, since each has only some of the tables' rows."""
    labels, scores = [], []
    for ids, wanted in rows.held_out():
        labels.append(wanted)
        scores += [model(piece.to(device)).cpu() for piece in ids.split(8192)]
    stream.check_labels(torch.cat(labels).numpy())
    return network.auc(torch.cat(labels).numpy(), torch.cat(scores).numpy())


def save(model: network.DeepFM, folder: Path) -> None:
    model.linear.export(folder / "linear.safetensors")
    model.factors.export(folder / "factors.safetensors")
    if dist.get_rank() == 0:
        save_file(model.mlp.state_dict(prefix="mlp."), folder / "model.safetensors")


def at_least(least: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not least <= value < 2**31:
            raise argparse.ArgumentTypeError(f"must be from {least} to {2**31 - 1}, not {text}")
        return value

    return number


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA", nargs="*", type=Path, help="default: the folder in SM_CHANNEL_DATA")
    for flag, kind, default, meaning in [
        ("--epochs", at_least(1), 8, "passes over the training rows"),
        ("--batch-size", at_least(1), 512, "rows in a step, over all workers"),
        ("--lr", at_least(0, float), 0.003, "the MLP's first learning rate, which falls with each epoch"),
        ("--weight-decay", at_least(0, float), 4e-4, "the L2 penalty on the MLP"),
        ("--table-lr", at_least(0, float), 0.05, "FTRL's learning rate for the embeddings"),
        ("--l2", at_least(0, float), 0.15, "the L2 penalty on the embeddings"),
        ("--width", at_least(1), 8, "numbers in an embedding"),
        ("--admit-after", at_least(1), 1, "sightings before an id gets an embedding; try 10 for Criteo"),
        ("--evict-after", at_least(1), None, "steps unseen before an id loses it"),
        ("--seed", at_least(0), 0, "for the split, the first weights and the order of rows"),
    ]:
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning} (default: %(default)s)")
    args = parser.parse_intermixed_args()
    if not args.data:
        channel = os.environ.get("SM_CHANNEL_DATA")
        if not channel:
            parser.error("name the DATA, or give it with `covey launch --input data=FOLDER`")
        args.data = [Path(channel)]
    return args


def main() -> None:
    args = arguments()
    files = clicks.ClickFiles(args.data)
    rows = stream.ClickStream(files, args.seed)
    if "RANK" not in os.environ:
        print(f"start this script with: covey launch --nproc-per-node 2 {' '.join(sys.argv)}", file=sys.stderr)
        raise SystemExit(2)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if dist.get_rank() == 0:
        for note in files.notes:
            print(note, file=sys.stderr)

    torch.set_flush_denormal(True)  # Decay takes unused weights to numbers so small that a CPU is slow with them.
    torch.manual_seed(args.seed)
    options = {"lr": args.table_lr, "admit_after": args.admit_after, "evict_after": args.evict_after, "seed": args.seed}
    model = network.DeepFM(files.fields, args.width, args.l2, **options).to(device)
    fit(model, rows, device, args)
    if "AIP_MODEL_DIR" in os.environ:
        save(model, Path(os.environ["AIP_MODEL_DIR"]))
    auc = evaluate(model, rows, device)
    if dist.get_rank() == 0:
        print(f"test AUC {auc:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except delimited.DataError as error:
        print(error, file=sys.stderr)
        raise SystemExit(2) from None
