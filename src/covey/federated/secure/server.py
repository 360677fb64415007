"""The server's four stages of a secure exchange.

What each stage has found is sealed before the next begins. A server that crashes therefore asks the
clients the same again, which they answer, and it never gets two sums that differ by one client.
No stage begins unless enough of the clients that are left have a weight above 0.
"""

import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from covey.core.values import codec
from covey.core.values.arrays import Array
from covey.core.values.nested import Value
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.dithering import DitheredMean, dither
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.sums import Summation, WrappingSum
from covey.federated.exchange.keystream import add_masks, derive
from covey.federated.exchange.secure_options import FEWEST, SecureAggregation
from covey.federated.exchange.sending import CallSender, CohortCall
from covey.federated.exchange.tally import Tally
from covey.federated.fleet import Cohort, Delivery, Intake
from covey.federated.journal.database import RESULTS_ERASED
from covey.federated.secure import graph, shamir
from covey.federated.secure.client import Advertise, Mask, Reveal, Share, unpack_keys
from covey.federated.secure.encoding import WIDTHS, Encoding, Scale, Widths
from covey.federated.secure.keys import NOTE_BYTES, KeyAgreement, commitment, own_mask, public_key
from covey.federated.transforms.chain import Transform, TransformChain, fingerprint
from covey.protocol.states import EPSILON

_STAGES: tuple[type[Transform], ...] = (Advertise, Share, Mask, Reveal)


class SecureExchange:
    """The server's side of one exchange under secure aggregation (SecAgg+)."""

    def __init__(
        self,
        sender: CallSender,
        call: CohortCall,
        options: SecureAggregation,
        clip: float | None,
        min_clients: int | None,
    ) -> None:
        """`clip` is a bound on all values, if the results are clipped. `min_clients` is as the app gave it."""
        assert isinstance(call.aggregate, Summation)
        self._sender, self._options, self._like = sender, options, call.like
        self._aggregate = call.aggregate
        self._python_int = call.aggregate.python_int
        self._scale = Scale.of(options, len(call.cohort.members), call.aggregate.weighted, clip)
        self._minimum = max(call.cohort.minimum, FEWEST)
        size = len(call.cohort.members)
        by_default = min(call.cohort.minimum, math.ceil(size / 2))
        self._min_contributors = max(int(options.min_contributors or min_clients or by_default), FEWEST)
        self._failures: dict[int, str] = {}
        run, like = derive(sender.secret, "run"), self._like and self._like.outline()
        cover = Advertise(run, tuple(self._scale), self._python_int, like, self._min_contributors)
        chain = replace(call.chain, cover=cover)
        cohort = Cohort(call.cohort.members, self._minimum)
        intake = replace(call.intake, has_sequel=True)
        self._call = replace(call, chain=chain, cohort=cohort, like=None, aggregate=Collect(), intake=intake)
        self._call_id = fingerprint(call.task, call.position, self._call.arguments)

    def gather(self) -> tuple[Gathered, dict[int, bytes]]:
        """Run the four stages. Return the outcome, and the new states of the clients that are in it."""
        self._start_afresh_if_erased()
        try:
            return self._gather()
        except RoundFailed as error:
            # Nothing has come of it, so a resumed run starts afresh, with new keys. The last stage goes first.
            for name in ("sum", "masked", "notes", "adverts"):
                self._sender.forget(self._purpose(name))
            raise RoundFailed(str(error), self._failures | error.failures) from None

    def _start_afresh_if_erased(self) -> None:
        """A private run that stops has its clients' results erased. Nothing is revealed before they are masked."""
        sender, journal = self._sender, self._sender.folder.journal
        is_unmasked = sender.is_sealed(self._purpose("adverts")) and not sender.is_sealed(self._purpose("masked"))
        if is_unmasked and journal.is_sealed(RESULTS_ERASED):
            for name in ("notes", "adverts"):
                sender.forget(self._purpose(name))
            journal.unseal(RESULTS_ERASED)

    def _gather(self) -> tuple[Gathered, dict[int, bytes]]:
        adverts = self._stage("adverts", self._advertise)
        self._keys: dict[int, bytes] = adverts["keys"]
        self._contributors = set(adverts["contributors"])
        self._check_contributors(self._keys)
        layout, metrics = self._like or Layout.outlined(adverts["layout"], self._python_int), adverts["metrics"]
        rng = np.random.default_rng(int.from_bytes(derive(self._sender.secret, self._call_id, "graph")))
        self._circles = graph.circles(list(self._keys), self._options.neighbours, rng)
        self._holders = len(next(iter(self._circles.values())))
        self._minimum = max(self._minimum, graph.threshold(self._holders))

        notes = self._stage("notes", self._share)["notes"]
        self._check_contributors(notes)
        encoding = Encoding(self._scale, layout, metrics, Widths(*adverts["widths"]))
        masked = self._stage("masked", lambda: self._mask(notes, encoding))
        summed: list[int] = masked["clients"]
        self._check_contributors(summed)
        vector = self._stage("sum", lambda: self._unmask(masked["sum"], set(notes), summed))["sum"]

        total = encoding.total(vector)
        if total.clients != len(summed):
            raise self._failed("the masks did not cancel, so some client has sent a damaged update")
        if self._scale.weighted and not total.weight > 0:
            raise self._failed("the total weight is zero, so there is no mean. Do the clients have data?")
        means = total.metrics | dict.fromkeys(adverts["patchy"], math.nan)
        if EPSILON in means:  # only the largest is a guarantee, and a sum does not show it
            means |= {f"mean_{EPSILON}": means[EPSILON], EPSILON: math.nan}
        if isinstance(self._aggregate, DitheredMean):
            value = dither(encoding.decode(vector, total.weight, layout.widened()), layout, self._aggregate.position)
        else:
            value = encoding.decode(vector, total.weight)
        gathered = Gathered(value, means, {}, summed, dict(sorted(self._failures.items())))
        return gathered, {client: adverts["versions"][client] for client in summed if client in adverts["versions"]}

    def _check_contributors(self, left: Iterable[int]) -> None:
        count = len(self._contributors.intersection(left))
        if count >= self._min_contributors:
            return
        advice = "Do the clients have data?"
        if count >= FEWEST:
            advice = f"To open sums of fewer, give secure=SecureAggregation(min_contributors={count})"
        raise self._failed(
            f"the sum stays closed, since only {count} of its clients would have a weight above 0, and the minimum is "
            f"{self._min_contributors}. {advice}"
        )

    def _stage(self, name: str, ask: Callable[[], Value]) -> dict[str, Any]:
        found: dict[str, Any] = self._sender.once(self._purpose(name), ask)
        self._failures |= found.get("failures", {})
        return found

    def _purpose(self, stage: str) -> Value:
        return self._call_id, self._call.cohort.members, stage

    def _advertise(self) -> Value:
        tally, adverts = self._sender.tally(self._call), dict[int, Any]()

        def checked() -> Generator[Delivery, None, None]:
            for delivery in tally.deliveries:
                yield Delivery([self._read_advert(reply, tally, adverts) for reply in delivery.replies])

        gathered = tally.gather(Collect(), checked())
        contributors = [client for client in gathered.clients if adverts[client]["metrics"] is not None]
        lists = [adverts[client]["metrics"] for client in contributors]
        named = dict.fromkeys(name for names in lists for name in names)
        common = set(named).intersection(*lists)
        widths = zip(*(adverts[client]["widths"] for client in gathered.clients), strict=True)
        return {
            "widths": list(map(max, widths)),
            "keys": {client: adverts[client]["keys"] for client in gathered.clients},
            "contributors": contributors,
            "layout": adverts[gathered.clients[0]]["layout"],
            # A mean over only some of the clients would give away the weight of the others.
            "metrics": [name for name in named if name in common],
            "patchy": [name for name in named if name not in common],
            "versions": tally.versions,
            "failures": gathered.failures,
        }

    def _read_advert(self, reply: Reply, tally: Tally, adverts: dict[int, Any]) -> Reply:
        if reply.failure:
            return reply
        advert = adverts[reply.client] = tally.value_of(reply)
        try:
            layout, keys = Layout.outlined(advert["layout"], self._python_int), unpack_keys(advert["keys"])
            for key in (keys.channel, keys.pairing):
                KeyAgreement(0, os.urandom(32), self._call_id).mask(1, key)
            names = [] if advert["metrics"] is None else advert["metrics"]
            is_whole = isinstance(advert["keys"], bytes) and len(keys.commitment) == 32
            if not (is_whole and isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError
            if not all(type(words) is int and words in WIDTHS for words in Widths(*advert["widths"])):
                raise ValueError
            if advert["call"] != self._call_id:
                return Reply(reply.client, "has bound its keys to another call")
        except (ValueError, TypeError, LookupError):
            return Reply(reply.client, "sent malformed keys")
        if self._like and layout != self._like:
            return Reply(reply.client, self._like.objection_to(layout))
        return reply._replace(layout=layout)

    def _share(self) -> Value:
        parcels = {client: {peer: self._keys[peer] for peer in circle} for client, circle in self._circles.items()}
        stage = Share(self._call_id, len(self._keys))
        gathered = self._ask(stage, parcels, np.empty((self._holders, NOTE_BYTES), np.uint8))
        return {"notes": {client: got.value for client, got in gathered.value.items()}, "failures": gathered.failures}

    def _mask(self, notes: Mapping[int, Array], encoding: Encoding) -> Value:
        parcels: dict[int, dict[int, bytes]] = {client: {} for client in notes}
        for sender, rows in notes.items():
            for receiver, row in zip(self._circles[sender], rows, strict=True):
                if receiver in parcels:
                    parcels[receiver][sender] = row.tobytes()
        stage = Mask(self._call_id, encoding.metrics, list(encoding.widths))
        gathered = self._ask(stage, parcels, np.empty(encoding.length, np.int64), aggregate=WrappingSum())
        return {"sum": gathered.value, "clients": gathered.clients, "failures": gathered.failures}

    def _unmask(self, vector: Array, sharers: set[int], summed: list[int]) -> Value:
        is_summed, needed = set(summed), graph.threshold(self._holders)
        parcels = {client: [peer for peer in self._circles[client] if peer in is_summed] for client in summed}
        if not graph.is_connected(parcels):
            raise self._failed("drop-outs have cut some clients off from the rest, which would show their own sum")
        like = np.empty((self._holders, shamir.SHARE_BYTES), np.uint8)
        shares: dict[int, dict[int, bytes]] = {client: {} for client in self._circles}
        # A client that drops out now is in the sum all the same.
        for holder, got in self._ask(Reveal(self._call_id), parcels, like, minimum=needed, quiet=True).value.items():
            for owner, row in zip(self._circles[holder], got.value, strict=True):
                if len(shares[owner]) < needed:
                    shares[owner][holder] = row.tobytes()

        masks = []
        for owner in sorted(sharers):
            peers = [peer for peer in self._circles[owner] if peer in is_summed]
            if not peers:
                continue
            if len(shares[owner]) < needed:
                raise self._failed(f"too many neighbours of {self._who(owner)} dropped out to take its masks off")
            secret, public = shamir.combine(shares[owner]), unpack_keys(self._keys[owner])
            if owner in is_summed and commitment(secret) == public.commitment:
                masks.append((own_mask(secret, self._call_id), -1))
            elif owner not in is_summed and public_key(secret) == public.pairing:
                pairing = KeyAgreement(owner, secret, self._call_id)
                masks += (pairing.mask(peer, unpack_keys(self._keys[peer]).pairing) for peer in peers)
            else:
                raise self._failed(
                    f"the shares of {self._who(owner)}'s secret do not fit; some client sent a wrong one"
                )
        add_masks(vector, masks)
        return {"sum": vector}

    def _ask(
        self, stage: Transform, parcels: Mapping[int, Value], like: Array, minimum: int | None = None, **changes: Any
    ) -> Gathered:
        intake, number = self._call.intake, _STAGES.index(type(stage)) + 1
        call = replace(
            self._call,
            intake=Intake(intake.turn, 1, sorted(parcels), None, number, number < len(_STAGES)),
            call=replace(self._call.call, args=(), kwargs={}),
            chain=TransformChain(cover=stage),
            cohort=Cohort(sorted(parcels), minimum or self._minimum),
            like=Layout(like),
            parcels={client: b"".join(codec.encode(parcel)) for client, parcel in parcels.items()},
            timed=False,
            **changes,
        )
        return self._sender.tally(call).gather(call.aggregate)

    def _who(self, client: int) -> str:
        return "a client" if self._call.is_secret else f"client {client}"

    def _failed(self, why: str) -> RoundFailed:
        return RoundFailed(f"{self._call.position} failed in secure aggregation: {why}")
