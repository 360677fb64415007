"""What a finished run says of the model that it has saved, from the lines of its metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.core.terminal import summarise

KEPT_ROUND = "kept_round"  # the metric in which `fit` names the best round so far, under `minimize=` or `maximize=`


def final_summary(lines: Sequence[Mapping[str, Any]]) -> str:
    """The last line of metrics, or the best round's if its model was kept, and then what was logged after the loop."""
    last = summarise(lines[-1]) if lines else ""
    if not (best := best_round_summary(lines)):
        return last
    return best if lines[-1].get("round") else f"{best}\n{last}"


def best_round_summary(lines: Sequence[Mapping[str, Any]]) -> str | None:
    """The round whose model the last loop has kept, with its metrics. None if that loop chose no best model."""
    rounds = [line for line in lines if line.get("round")]
    if not rounds or KEPT_ROUND not in (last := rounds[-1]):
        return None
    for line in rounds:
        if (line.get("loop"), line["round"]) == (last.get("loop"), last[KEPT_ROUND]):
            shown = {name: value for name, value in line.items() if name != KEPT_ROUND}
            if "epsilon" in last:  # every round was needed to tell which is best
                shown["epsilon"] = last["epsilon"]
            return f"kept the model of round {line['round']}, the best of {last['round']}:  {summarise(shown)}"
    return None
