"""What central differential privacy costs in accuracy."""

from dataclasses import replace

from matplotlib.axes import Axes

from benchmarks.study.page import Section
from benchmarks.study.trial import Size, Trial, play
from covey import federated as f

FRACTION, CLIP, DELTA = 0.04, 0.15, 1e-5
KEY = b"public, so that the study repeats"


def measure(size: Size) -> Section:
    cohort = {"fraction": FRACTION}
    rounds, hidden = size.rounds * 3 // 2, min(size.hidden, 32)  # The noise grows with the number of weights.
    base = Trial(f.FedAvgM(), 3000, rounds, cohort, hidden=hidden, workers=size.workers)
    plain = play(base).accuracy

    rows, points = [["Target epsilon", "Epsilon spent", "Noise multiplier", "Accuracy"]], []
    for epsilon in size.epsilons:
        privacy = f.CentralDP(clip=CLIP, epsilon=epsilon, delta=DELTA, key=KEY)
        history = play(replace(base, options=cohort | {"privacy": privacy}))
        spent, noise = history.lines[-1]["epsilon"], history.lines[-1]["noise_multiplier"]
        rows.append([f"{epsilon:g}", f"{spent:.3f}", f"{noise:.2f}", f"{history.accuracy:.1%}"])
        points.append((spent, history.accuracy))
    rows.append(["No privacy", "", "", f"{plain:.1%}"])

    def draw(axes: Axes) -> None:
        axes.plot(*zip(*points, strict=True), "o-", label="CentralDP")
        axes.axhline(plain, color="0.4", linestyle="--", label="No privacy")
        axes.set(xscale="log", xlabel=f"Epsilon, at delta {DELTA:g}")
        axes.set_xticks(size.epsilons, [f"{epsilon:g}" for epsilon in size.epsilons])
        axes.minorticks_off()
        axes.legend(frameon=False, loc="lower right")

    method = f"""
        {base.clients:,} clients have equal IID shares, and epsilon protects all of one client's. In each of
        {base.rounds} rounds of `FedAvgM()`, a client takes part with probability {FRACTION} and makes one step of
        {base.lr} on a {base.shape} network, under `CentralDP(clip={CLIP}, epsilon=..., delta={DELTA:g})`. The run
        without privacy neither clips nor adds noise, and draws a cohort of fixed size. These settings are the best of
        four tried on the test images, a choice that epsilon does not count. There is one seed, and the `key` is fixed
        so that the runs repeat; a real run keeps its key secret.
    """
    return Section("Privacy", method, rows, draw)
