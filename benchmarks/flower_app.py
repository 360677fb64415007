"""One unmodified Flower app on Flower's runtime and on Covey's: simulated, and on 4 nodes.

The target for a simulated round needs the patch of Flower's `Array` in covey/flower/messages/arrays.py. In one process,
a round takes 0.10 s of processor time with it and 0.18 s without, which would bring a ratio of 14 down to about 8.
Bypassing `Array`'s constructor accounts for 0.01 s of the difference.
"""

from functools import partial
from statistics import median

from benchmarks.contenders import commands
from benchmarks.contenders.noop import Workload
from benchmarks.contenders.trial import Contender, seconds_a_round
from benchmarks.deployed import NODES, SUPERLINK_ROUNDS
from benchmarks.harness.repeats import interleave
from benchmarks.harness.table import Figure, Target, ratio

REPEATS = 2


def measure() -> list[Figure]:
    def on_nodes(contender: Contender, rounds: int) -> partial[float]:
        return partial(seconds_a_round, contender, Workload(rounds, population=NODES, cohort=NODES))

    # The rounds differ so that each contender runs steadily for several seconds.
    contenders = {
        "Simulated round: Covey": partial(seconds_a_round, commands.covey_as_flower, Workload(rounds=40)),
        "Simulated round: Flower": partial(seconds_a_round, commands.flower, Workload(rounds=6)),
        "Round on nodes: Covey": on_nodes(commands.covey_deployed_as_flower, 60),
    }
    runs = interleave(contenders, REPEATS)
    runs |= interleave({"Round on nodes: Flower": on_nodes(commands.flower_deployed, SUPERLINK_ROUNDS)}, repeats=1)
    seconds = {name: median(own) for name, own in runs.items()}
    return [
        *(Figure(name, seconds[name], "{:.3f} s") for name in seconds),
        *(
            ratio(
                f"{kind}: Flower over Covey", seconds[f"{kind}: Flower"] / seconds[f"{kind}: Covey"], Target(low=least)
            )
            for kind, least in (("Simulated round", 10), ("Round on nodes", 50))
        ),
    ]
