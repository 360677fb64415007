"""FedBuff against FedAvg in virtual time, with as many clients at work."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from benchmarks.study.page import Section
from benchmarks.study.trial import History, Size, Trial, play
from covey import federated as f

CLOCK = {"seconds": 60, "spread": 1, "dropout": 0.1}
CONCURRENCY, BUFFER, DEADLINE = 20, 10, 120
GOALS = (0.75, 0.80, 0.82)
WINDOW = 5


def measure(size: Size) -> Section:
    rounds = 2 * size.rounds
    base = Trial(f.FedAvg(), 200, rounds, alpha=0.5, hidden=size.hidden, clock=CLOCK, workers=size.workers)
    cohort = {"clients": CONCURRENCY, "min_clients": 1}
    buffered = replace(base, strategy=f.FedBuff(concurrency=CONCURRENCY), options={"clients": BUFFER})
    histories = {
        "FedAvg": play(replace(base, options=cohort)),
        f"FedAvg, deadline of {DEADLINE} s": play(replace(base, options=cohort | {"deadline": DEADLINE})),
        "FedBuff": play(replace(buffered, rounds=rounds * CONCURRENCY // BUFFER)),
    }

    rows = [["Strategy", *(f"Minutes to {goal:.0%}" for goal in GOALS), "Rounds", "Minutes in all", "Accuracy"]]
    for name, history in histories.items():
        minutes, accuracy = _curve(history)
        reached = [f"{minutes[accuracy >= goal][0]:.0f}" if accuracy.max() >= goal else "not reached" for goal in GOALS]
        rows.append([name, *reached, str(len(history.lines)), f"{minutes[-1]:.0f}", f"{history.accuracy:.1%}"])

    def draw(axes: Axes) -> None:
        for name, history in histories.items():
            axes.plot(*_curve(history), label=name)
        axes.set(xscale="log", xlabel="Virtual minutes")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(frameon=False, loc="lower right")

    method = f"""
        A task takes the median client {CLOCK["seconds"]} virtual seconds, speeds have a `spread` of {CLOCK["spread"]},
        and {CLOCK["dropout"]:.0%} of tasks drop out. Training is as in the first study, with `alpha={base.alpha}` and
        one seed. FedAvg asks {CONCURRENCY} clients and waits for the slowest, or until its deadline; FedBuff keeps
        {CONCURRENCY} at work and steps at every {BUFFER} results, with its other settings at their defaults. Times and
        curves are those of the mean accuracy of the latest {WINDOW} rounds.
    """
    return Section("Slow clients", method, rows, draw)


def _curve(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Smoothed, so that one lucky round does not count as reaching a goal."""
    accuracy = np.convolve(history.column("accuracy"), np.full(WINDOW, 1 / WINDOW), "valid")
    return np.array(history.column("virtual_seconds")[WINDOW - 1 :]) / 60, accuracy
