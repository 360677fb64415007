"""Training that never waits for a slow client."""

from dataclasses import KW_ONLY, dataclass

from covey.federated.strategies.optimizers import PlainStep
from covey.federated.strategies.strategy import Ask
from covey.federated.tally import Gathered


@dataclass(frozen=True)
class FedBuff(PlainStep):
    """Keep `concurrency` clients at work, and step whenever `clients=` of them are back. See `Run.stream`.

    Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", 2022.
    """

    _: KW_ONLY
    concurrency: int = 20
    max_staleness: int = 20
    discount: float = 0.5

    def _gather(self, ask: Ask) -> Gathered:
        pace = {"concurrency": self.concurrency, "max_staleness": self.max_staleness, "discount": self.discount}
        return ask.run.stream(ask.call, **pace, **ask.options)  # type: ignore[arg-type]
