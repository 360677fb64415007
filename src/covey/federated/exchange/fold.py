"""Adding a cohort up in an order that the cohort alone decides.

Float addition is not associative. So the sorted cohort is cut into groups, each group is added from
left to right, and the groups' sums are added from left to right. Workers can add groups in
parallel, and neither their number nor the order of arrival changes a bit of the result.
"""

import math
from collections.abc import Sequence

from covey.core.values import codec
from covey.federated.aggregate import spool
from covey.federated.aggregate.accumulator import Accumulator, Allocate
from covey.federated.aggregate.layout import Layout, flatten
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.sums import Summation
from covey.federated.fleet import Delivery, Exchange, Subtotal

# The grouping decides the bytes, so a journal records these and a resumed run keeps to them.
GROUPING = (32, 4, 32)


def cut(cohort: Sequence[int], grouping: Sequence[int]) -> list[Sequence[int]]:
    """Cut a cohort into even groups. A small one gains little from groups, and is more exact without."""
    smallest_grouped_cohort, fewest_groups, largest_group = grouping
    size = len(cohort)
    groups = size if size < smallest_grouped_cohort else max(fewest_groups, math.ceil(size / largest_group))
    return [cohort[size * number // groups : size * (number + 1) // groups] for number in range(groups)]


class OrderedSum:
    """Adds up deliveries in the cohort's order, whatever order they come in.

    It keeps a total for each layout, since without `like` the right one is known only at the end.
    """

    def __init__(self, exchange: Exchange, summation: Summation, allocate: Allocate) -> None:
        self._allocate = allocate
        self._totals: dict[Layout, Accumulator] = {}
        self._terms = exchange.terms
        self._summation = summation
        self._groups = iter(exchange.groups)
        self._group = next(self._groups, None)
        self._waiting: dict[int, Reply] = {}
        self._subtotals: dict[int, Subtotal] = {}

    def take(self, delivery: Delivery) -> None:
        """Accept a delivery, and add each group that is complete and next in turn."""
        self._waiting.update((reply.client, reply) for reply in delivery.replies)
        if delivery.subtotal:
            self._subtotals[delivery.replies[0].client] = delivery.subtotal
        while self._group and all(index in self._waiting for index in self._group):
            self._add_group(self._group)
            self._group = next(self._groups, None)

    def _add_group(self, group: Sequence[int]) -> None:
        for subtotal in [self._subtotals.pop(client) for client in group if client in self._subtotals]:
            self.total(subtotal.layout).add(*subtotal.take())
        single = [reply for reply in map(self._waiting.pop, group) if reply.update or reply.value is not None]
        # A partial of one update is that update, so it can go straight into the total.
        direct = [reply for reply in single if reply.outlier or len(group) == 1]
        partials: dict[Layout, Accumulator] = {}
        for reply in single:
            if not reply.outlier and len(group) > 1:
                layout = self._layout(reply)
                if layout not in partials:
                    partials[layout] = self._summation.partial(layout)
                self._add(reply, partials[layout])
        for layout, partial in partials.items():
            self.total(layout).add(partial.arrays, partial.scale)
        for reply in direct:
            self._add(reply, self.total(self._layout(reply)))

    def _add(self, reply: Reply, target: Accumulator) -> None:
        if not reply.update:
            target.add(flatten(reply.value), reply.weight)
            return
        path = self._terms.spool / reply.update
        target.add(flatten(codec.view(path)), reply.weight)
        spool.check(path, reply.checksum)
        path.unlink()

    def _layout(self, reply: Reply) -> Layout:
        layout = self._terms.like or reply.layout
        assert layout
        return layout

    def total(self, layout: Layout) -> Accumulator:
        """The running total of the values that have this layout."""
        if layout not in self._totals:
            self._totals[layout] = self._summation.total(layout, self._allocate)
        return self._totals[layout]
