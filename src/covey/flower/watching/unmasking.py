"""Keeping Flower's SecAgg+ from opening one client's update, which it does if the others have no examples."""

from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage

from covey.core.errors import CoveyError
from covey.federated.exchange.secure_options import FEWEST
from covey.flower.messages.screening import WEIGHTS


class UnmaskingGuard:
    """Stops a SecAgg+ sum from being unmasked if too few clients have contributed to it.

    It can tell, since a masked update has its number of examples in the clear.
    """

    def __init__(self) -> None:
        self._contributors: set[int] = set()

    def received(self, replies: Iterable[Message]) -> None:
        """Note the nodes whose masked updates rest on some examples."""
        for reply in replies:
            if Key.MASKED_PARAMETERS in _record(reply):
                records = reply.content.metric_records.values()
                if all(record[name] for record in records for name in WEIGHTS if name in record):
                    self._contributors.add(reply.metadata.src_node_id)

    def objection(self, messages: Iterable[Message]) -> CoveyError | None:
        """The error to end the run with, if these messages would unmask a sum of too few."""
        stages = [_record(message).get(Key.STAGE) for message in messages]
        if Stage.SETUP in stages:
            self._contributors.clear()
        if Stage.UNMASK not in stages or len(self._contributors) >= FEWEST:
            return None
        return CoveyError(
            f"the SecAgg+ sum stays closed, since only {len(self._contributors)} of its clients have a number of "
            f"examples above 0, and the minimum is {FEWEST}. Do the clients have data?"
        )


def _record(message: Message) -> Mapping[str, object]:
    return message.content.config_records.get(RECORD_KEY_CONFIGS, {}) if message.has_content() else {}
