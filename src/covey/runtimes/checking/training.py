"""The checks that train a small model: that it learns, that it calls nobody, and that it does so on a GPU."""

import math
from typing import Any

from covey.core.errors import sample
from covey.runtimes.checking.contracts import run_where_it_fits
from covey.runtimes.checking.subject import BuildUnderTest, CheckFailed, CheckPassed, CheckSkipped


def unit(subject: BuildUnderTest) -> CheckPassed:
    """Check that a small model's loss halves, and that it predicts the same when loaded from its checkpoint."""
    return _judge(subject.probe("train"))


def gpu(subject: BuildUnderTest) -> CheckPassed:
    """Do the `unit` check as a job with one GPU."""
    found, _ = run_where_it_fits(subject, "train", {"args": ["gpu"], "pools": {"primary": {"gpus": 1}}}, "no GPU")
    return _judge(found)


def telemetry(subject: BuildUnderTest) -> CheckPassed:
    """Train with no network, and check that nothing has tried to use one."""
    found = subject.probe("listen", *([] if subject.runtime.image else ["unshare"]), offline=True)
    if found["calls"]:
        raise CheckFailed(f"it tried to reach {sample(found['calls'])}")
    if found["packets"]:
        raise CheckFailed(f"something in it tried to reach the network, {found['packets']} times")
    if found["status"]:
        raise CheckFailed("it does not train without a network")
    if found["packets"] is None:
        raise CheckSkipped(
            "this machine allows no user namespace, in which to watch for more than Python's own sockets"
        )
    return CheckPassed("nothing tried to reach the network")


def _judge(found: Any) -> CheckPassed:
    (first, *_, last), before, after = found["losses"], found["before"], found["after"]
    if not last < first / 2:
        raise CheckFailed(f"the loss has not halved: it went from {first:.3g} to {last:.3g}")
    is_same = len(before) == len(after) > 0 and all(map(_agree, before, after))
    if not is_same:
        raise CheckFailed("the model predicts otherwise once it is loaded from its checkpoint")
    return CheckPassed(f"the loss fell from {first:.3g} to {last:.3g}, and the checkpoint came back the same")


def _agree(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-6)
