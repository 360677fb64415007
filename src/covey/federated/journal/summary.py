"""The summary that a finished run prints about its saved model, made from its lines of metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.core.console.terminal import summarise
from covey.protocol.states import EPSILON, NO_EPSILON

KEPT_ROUND = "kept_round"  # the metric in which `fit` names the best round so far, under `minimize=` or `maximize=`


def final_summary(lines: Sequence[Mapping[str, Any]]) -> str:
    """The last line of metrics, or the best round's if its model was kept, and then what was logged after the loop."""
    last = summarise(lines[-1]) if lines else ""
    best = best_round_summary(lines)
    if not best:
        return last
    return best if lines[-1].get("round") else f"{best}\n{last}"


def best_round_summary(lines: Sequence[Mapping[str, Any]]) -> str | None:
    """The round whose model the last loop has kept, with its metrics. None if that loop chose no best model."""
    rounds = [line for line in lines if line.get("round")]
    if not rounds or KEPT_ROUND not in rounds[-1]:
        return None
    last = rounds[-1]
    for line in rounds:
        if (line.get("loop"), line["round"]) == (last.get("loop"), last[KEPT_ROUND]):
            shown = {name: value for name, value in line.items() if name != KEPT_ROUND}
            # Every round was needed to tell which is best.
            latest: Mapping[str, Any] = next((one for one in reversed(lines) if EPSILON in one), {})
            if "noise_multiplier" in line or EPSILON in last:
                shown |= {name: latest[name] for name in (EPSILON, NO_EPSILON) if name in latest}
            return f"kept the model of round {line['round']}, the best of {last['round']}:  {summarise(shown)}"
    return None
