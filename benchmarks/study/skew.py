"""Every synchronous strategy, on clients whose labels differ widely."""

from dataclasses import replace
from statistics import fmean

from matplotlib.axes import Axes

from benchmarks.study.page import Section
from benchmarks.study.trial import Size, Trial, play
from covey import federated as f

COHORT, FAULTY, DROPOUT = 20, 4, 0.4


def measure(size: Size) -> Section:
    base = Trial(f.FedAvg(), 200, size.rounds, {"clients": COHORT}, alpha=0.1, hidden=size.hidden, workers=size.workers)
    strategies = [
        *(f.FedAvg(), f.FedAvgM(), f.FedProx(), f.Scaffold(), f.FedAdam(), f.FedAdagrad(), f.FedYogi()),
        f.QFedAvg(client_lr=base.lr),
        *(f.FedMedian(), f.FedTrimmedAvg(), f.Krum(FAULTY), f.MultiKrum(FAULTY), f.Bulyan(FAULTY)),
    ]
    trials = [replace(base, strategy=strategy) for strategy in strategies]
    trials.append(replace(base, strategy=f.FaultTolerantFedAvg(), clock={"dropout": DROPOUT}))

    rows, scores = [["Strategy", "Settings", "Accuracy", "Lowest to highest seed"]], {}
    for trial in trials:
        histories = [play(replace(trial, seed=seed)) for seed in range(size.seeds)]
        name, settings = type(trial.strategy).__name__, _settings(trial.strategy)
        if trial.clock:
            skipped = fmean("skipped" in line for history in histories for line in history.lines)
            settings += f"; {DROPOUT:.0%} of tasks drop out, so {skipped:.0%} of rounds were skipped"
        scores[name] = seeds = [history.accuracy for history in histories]
        rows.append([name, settings, f"{fmean(seeds):.1%}", f"{min(seeds):.1%} to {max(seeds):.1%}"])

    def draw(axes: Axes) -> None:
        axes.bar(list(scores), [fmean(seeds) for seeds in scores.values()], color="lightsteelblue")
        points = [(name, score) for name, seeds in scores.items() for score in seeds]
        axes.plot(*zip(*points, strict=True), "k.", markersize=4, label="One seed")
        axes.set_xticks(list(scores), list(scores), rotation=40, ha="right", rotation_mode="anchor")
        axes.set_ylim(0, 1)
        axes.legend(frameon=False)

    method = f"""
        {base.clients} clients share the data by `partition.dirichlet(alpha={base.alpha})`, and none is hostile. In each
        of {base.rounds} rounds, {COHORT} drawn at random train a {base.shape} network for one epoch, with a learning
        rate of {base.lr} and batches of {base.batch}. Nothing was tuned: each strategy has its defaults, so the table
        shows what those give, and is no ranking of the methods. Accuracy is the mean of {size.seeds} seeds, which
        decide the split, the first model and the cohorts. The robust strategies take unusual clients for hostile ones,
        and Krum keeps one client's model, which has seen few of the labels.
    """
    return Section("Clients with unlike data", method, rows, draw)


def _settings(strategy: f.Strategy) -> str:
    numbers = [f"{name}={value:g}" for name, value in vars(strategy).items() if isinstance(value, int | float)]
    return f"`{', '.join(numbers)}`" if numbers else ""
