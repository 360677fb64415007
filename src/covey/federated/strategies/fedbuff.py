"""Training that never waits for a slow client."""

from dataclasses import KW_ONLY, dataclass

from covey.federated.strategies.optimizers import PlainStep
from covey.federated.strategies.round import Round


@dataclass(frozen=True)
class FedBuff(PlainStep):
    """Keep `concurrency` clients at work, and step whenever `clients=` of them are back. See `Run.stream`.

    Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation", 2022.
    """

    _: KW_ONLY
    concurrency: int = 20
    max_staleness: int = 20
    discount: float = 0.5

    def _prepare(self, round: Round) -> None:
        round.use(concurrency=self.concurrency, max_staleness=self.max_staleness, discount=self.discount)
