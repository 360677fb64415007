"""The robust strategies and FedAvg, with and without clients that flip the sign of their update."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from benchmarks.study.page import Section
from benchmarks.study.trial import Size, Trial, play
from covey import federated as f

CLIENTS, HOSTILE, ATTACK = 20, 4, -10
MARGIN = 0.03  # that a robust strategy may lose
COLLAPSED = 0.2  # twice what guessing gets


def measure(size: Size) -> Section:
    base = Trial(
        f.FedAvg(), CLIENTS, size.rounds, hidden=size.hidden, lr=0.1, decay=True, examples=320, workers=size.workers
    )
    trim = HOSTILE / CLIENTS
    robust = [f.FedMedian(), f.FedTrimmedAvg(trim), f.Krum(HOSTILE), f.MultiKrum(HOSTILE), f.Bulyan(HOSTILE)]
    trials = {type(strategy).__name__: replace(base, strategy=strategy) for strategy in [base.strategy, *robust]}
    clean = {name: play(trial).accuracy for name, trial in trials.items()}
    attacked = {name: play(replace(trial, hostile=HOSTILE, attack=ATTACK)) for name, trial in trials.items()}

    rows, missed = [["Strategy", "Clean", "Attacked", "Points from its clean run", "Points from clean FedAvg"]], []
    for name, history in attacked.items():
        score = history.accuracy
        shown = f"{score:.1%}" + (f", and not finite after round {len(history.lines)}" if history.diverged else "")
        gaps = [f"{100 * (score - clean[other]):+z.1f}" for other in (name, "FedAvg")]
        rows.append([name, f"{clean[name]:.1%}", shown, *gaps])
        if name == "FedAvg":
            if score > COLLAPSED:
                missed.append(f"FedAvg kept {score:.1%}, so the attack is too weak to show anything.")
        elif (best := max(clean[name], clean["FedAvg"])) - score > MARGIN:
            missed.append(f"{name} ended at {score:.1%}, over {100 * MARGIN:g} points below a clean run's {best:.1%}.")

    def draw(axes: Axes) -> None:
        places, scores = np.arange(len(trials)), [history.accuracy for history in attacked.values()]
        for shift, label, heights in ((-0.21, "Clean", list(clean.values())), (0.21, "Attacked", scores)):
            bars = axes.bar(places + shift, heights, 0.42, label=label)
            axes.bar_label(bars, fmt=lambda height: f"{100 * height:.1f}", fontsize=8)
        axes.set_xticks(places, list(trials), rotation=40, ha="right", rotation_mode="anchor")
        axes.set_ylim(0, 1)
        axes.legend(frameon=False, ncols=2, loc="upper right", borderaxespad=0)

    method = f"""
        {HOSTILE} of {CLIENTS} clients send their update times {ATTACK}. The split is `partition.iid`, the case that
        these strategies are made for, and all clients take part in every round, so exactly {trim:.0%} of each cohort is
        hostile, which `trim={trim:g}` and `faulty={HOSTILE}` match. A cohort drawn at random can hold more, and needs
        higher settings. In each of {base.rounds} rounds a client trains on {base.examples} of its examples, with a
        learning rate that falls from {base.lr} to 0; there is one seed. The command fails unless FedAvg falls to
        {COLLAPSED:.0%} or less, and each of the others ends within {100 * MARGIN:g} points of both its own clean run
        and FedAvg's.
    """
    return Section("Hostile clients", method, rows, draw, missed)
