"""One job's devices and openings: who is given a seat, and whose report counts. It does no I/O and reads no clock."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Row

from covey.coordinator.devices.members import Participant, Participants
from covey.coordinator.devices.opening import Opening, Seat
from covey.coordinator.store import tables
from covey.coordinator.store.batch_writer import BatchWriter
from covey.coordinator.timeouts import DEFAULT_TIMEOUTS, Timeouts
from covey.protocol.devices.messages import Funnel, PassRecord
from covey.protocol.devices.openings import OpeningEntry, OpeningRequest, OpeningStatus, OpeningTerms
from covey.protocol.devices.participation import Policy
from covey.protocol.messages import TaskReport
from covey.protocol.phases import PhaseOutcome

NO_ROUND = "no round is taking devices"
OVER = "the round is over"
ENOUGH = "has all the devices that it needs"


class Population:
    """The state of one job on devices. Changes are queued in the `BatchWriter`, which the caller flushes."""

    def __init__(
        self,
        job: str,
        batch_writer: BatchWriter,
        stored: Sequence[Sequence[Row[Any]]] = ((), (), ()),
        now: float = 0,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ):
        members, openings, seats = stored
        self.members = Participants(job, batch_writer, members)
        self.openings = {
            r.id: Opening(r.id, r.number, OpeningTerms.model_validate_json(r.terms), r.closed) for r in openings
        }
        self.current: Opening | None = (
            None  # it alone gives seats, and only once a server process has told of the versions
        )
        self.versions: dict[int, str | None] = {}
        self._job, self._batch_writer, self._come_back = job, batch_writer, timeouts.come_back
        self._sequence = max([0, *(row.number for row in openings), *(row.sequence or 0 for row in seats)])
        for row in seats:
            opening, report = self.openings[row.opening], row.report and TaskReport.model_validate_json(row.report)
            seat = opening.seats[row.client] = Seat(
                row.client, row.ticket, row.state, row.sequence, report, row.refused
            )
            opening.offered.add(seat.client)
            opening.applied.add(seat.client)
            if report:
                self._file(opening, seat)
            elif opening.terms.flow or opening.closed is None:
                opening.working[seat.client] = now

    # What the server process does.

    def post(self, request: OpeningRequest, now: float) -> Opening:
        """Put a call out, and drop the openings of committed rounds. The same terms again find their reports."""
        terms, call = request.terms, request.terms.call
        if request.afresh:
            self.versions.clear()
        self.versions |= request.versions
        if terms.flow:
            self._settle_flow(terms)
        for old in list(self.openings.values()):
            is_kept = (
                old.terms.flow and old.terms.call.epoch in call.keeps and old.terms.call.moment[1] == call.moment[1]
            )
            if old.terms.call.epoch != call.epoch and not is_kept:
                self.drop(old)
        # Not looked up by the hash, which differs for stored terms once a release has given them another field.
        content = _content(terms)
        related = (one for one in self.openings.values() if one.terms.call.moment == call.moment)
        opening = next((one for one in related if _content(one.terms) == content), None)
        if not opening:
            id = hashlib.sha256(f"{self._job} {content}".encode()).hexdigest()[:24]
            opening = Opening(id, self._next(), terms)
            self._add(opening)
        self.current = opening
        self.current.last_active = now
        return self.current

    def refuse(self, opening: Opening, refusals: Mapping[int, str]) -> None:
        """Leave out reports that have failed the server process's checks, which frees their seats.

        Their participations still count, since the server process has seen their results.
        """
        for one in self._related(opening):
            for seat in one.since(min(refusals, default=self._sequence + 1) - 1):
                reason = refusals.get(seat.sequence or 0)
                if seat.is_good and reason:
                    member = self.members.listed[seat.client]
                    seat.refused, one.good, member.contributions = (
                        True,
                        one.good - 1,
                        member.contributions - (one.terms.stage == 1),
                    )
                    self._save_seat(one, seat)
                    self._batch_writer.count(one.id, "accepted", -1)
                    self._lose(one, member, "refused", f"its update was left out of {opening}: it {reason}")

    def close(self, opening: Opening) -> None:
        """Give no more seats in an opening, and fix which reports it has."""
        if opening.closed is None:
            opening.closed = self._sequence
            self._save(opening)
            if not opening.terms.flow:
                self._dismiss(opening)

    def drop(self, opening: Opening) -> None:
        """Delete an opening with its seats."""
        self._dismiss(opening)
        del self.openings[opening.id]
        self._batch_writer.drop(opening.id)

    def erase_updates(self) -> None:
        """Take the values out of the reports of secret openings, so that no blob is kept for them."""
        for opening in self.openings.values():
            for seat in opening.reports if opening.terms.call.is_secret else ():
                if seat.report and seat.report.value:
                    seat.report.value = None
                    self._save_seat(opening, seat)

    def status(self, opening: Opening, after: int, now: float, patience: float) -> OpeningStatus:
        """Describe an opening, and free the seats of silent devices. `patience` is the longest retry window."""
        related, last = self._related(opening), self._sequence if opening.closed is None else opening.closed
        for one in related:
            for client in [client for client, heard in one.working.items() if now - heard > self._come_back]:
                del one.working[client]
                self._lose(one, self.members.listed[client], "fell silent", f"it fell silent in {one}")
        entries = [
            OpeningEntry(
                sequence=seat.sequence or 0,
                client=seat.client,
                number=_number(one),
                state=seat.state,
                report=seat.report,
            )
            for one in related
            for seat in one.since(after)
            if seat.report and (seat.sequence or 0) <= last
        ]
        exhausted = len(opening.done) >= len(opening.invitees or self.members.listed) >= opening.terms.goal
        unheard = (self.members.listed[client] for client in opening.done if client not in opening.seats)
        return OpeningStatus(
            reports=sorted(entries, key=lambda entry: entry.sequence),
            closed=opening.closed is not None,
            working=sum(len(one.working) for one in related),
            exhausted=exhausted,
            used_up=exhausted and all(_bar(opening, member) is Policy.MAX_PARTICIPATIONS for member in unheard),
            quiet=now - opening.last_active > self._come_back + (patience if opening.terms.stage == 1 else 0),
            population=len(self.members.listed),
            live=[_number(one) for one in related if one.working or one.since(after)],
        )

    # What devices do.

    def objection(self, member: Participant, declined: Collection[str] = ()) -> str | None:
        """Why there is no seat for it in the current opening, eligibility aside."""
        opening = self.current
        if not opening or opening.closed is not None:
            return NO_ROUND
        terms, related = opening.terms, self._related(opening)
        if opening.invitees is not None and member.index not in opening.invitees:
            return f"{opening} is for other devices"
        cursor = terms.flow.cursor if terms.flow else 0
        seats = (one.seats.get(member.index) for one in related)
        if any(seat and (seat.sequence or 0) > cursor for seat in seats):
            opening.done.add(member.index)
            return f"it has answered in {opening} already"
        if opening.id in declined:
            opening.done.add(member.index)
            return f"it is not eligible for {opening}"
        return None if self._free_seats(opening) > 0 else f"{opening} {ENOUGH}"

    def hear(self, member: Participant, passes: Iterable[PassRecord]) -> None:
        """Note the openings for which a device's past passes found it not eligible.

        A device that comes seldom declines nothing, since it looks again. Still, no round should wait for it.
        """
        for one in passes:
            opening = self.openings.get(one.opening or "")
            if opening and one.ending().outcome is PhaseOutcome.NOT_ELIGIBLE:
                opening.done.add(member.index)

    def offer(self, member: Participant, now: float) -> Opening | str:
        """Offer a device the current opening, or say why not."""
        opening = self.current
        assert opening
        if not opening.extend_offer(member.index, self._free_seats(opening), now):
            return f"{opening} {ENOUGH}"
        self._count_once(opening, opening.offered, member, "offered")
        return opening

    def seat(self, opening: Opening, member: Participant, now: float) -> Seat | str:
        """Give a device a seat, or say why not. A repeat gets the same seat."""
        opening.pending.pop(member.index, None)
        if member.index in opening.working:
            return opening.seats[member.index]
        self._count_once(opening, opening.offered, member, "offered")
        policy = _bar(opening, member)
        if policy:
            if member.index not in opening.done:
                opening.done.add(member.index)
                self._lose(opening, member, f"turned away ({policy})", f"it was turned away from {opening} by {policy}")
            return f"the coordinator's record bars it by {policy}"
        self._count_once(opening, opening.applied, member, "eligible")
        reason = self.objection(member) if opening is self.current else OVER
        if reason:
            return reason
        is_first = member.index not in opening.seats
        self._batch_writer.count(opening.id, "assigned", is_first)
        if is_first and opening.terms.counts_seats:
            member.take_part(opening.terms.eligibility)
            self.members.save(member, f"it was given a seat in {opening}")
        seat = opening.seats[member.index] = Seat(member.index, secrets.token_hex(16), self.versions.get(member.index))
        opening.working[member.index] = opening.last_active = now
        self._save_seat(opening, seat)
        return seat

    def pulse(self, opening: Opening, seat: Seat, now: float) -> None:
        """Note that a seat's device is still at work."""
        if not seat.report:
            opening.working[seat.client] = (self.current or opening).last_active = now

    def release(self, member: Participant, loss: str = "gave up", detail: str | None = None) -> None:
        """Free the seats of a device that is no longer at work. It may apply again."""
        for opening in self.openings.values():
            if opening.working.pop(member.index, None) is not None:
                why = f"{loss} ({detail})" if detail else loss
                self._lose(opening, member, loss, f"it gave its seat in {opening} back: {why}")

    def is_working(self, name: str) -> bool:
        """Whether a device is at work on a task of this job."""
        member = self.members.by_name.get(name)
        return bool(member and any(member.index in opening.working for opening in self.openings.values()))

    def answer(self, opening: Opening, seat: Seat, report: TaskReport, now: float, loss: str = "failed") -> bool:
        """Take a report, and return whether it was in time. Good ones are taken up to the goal, and not one more."""
        if seat.report:
            return True
        member = self.members.listed[seat.client]
        if not self.takes_report(opening, seat):
            return False
        seat.sequence, seat.report, (self.current or opening).last_active = self._next(), report, now
        self._file(opening, seat)
        self._save_seat(opening, seat)
        self._batch_writer.count(opening.id, "reported")
        if report.failure:
            self._lose(opening, member, loss, f"in {opening} it {report.failure}")
        else:
            member.contributions += opening.terms.stage == 1
            if not opening.terms.counts_seats:
                member.take_part(opening.terms.eligibility)
            self.members.save(member, f"it contributed to {opening}")
            self._batch_writer.count(opening.id, "accepted")
        return True

    def takes_report(self, opening: Opening, seat: Seat) -> bool:
        """Whether a seat may still report. One that has lapsed may, unless its device has been given another."""
        is_held = self.openings.get(opening.id) is opening and opening.seats[seat.client] is seat
        is_replaced = any(seat.client in one.seats for one in self._related(opening) if one.number > opening.number)
        is_barred = _bar(opening, self.members.listed[seat.client])
        return is_held and opening.takes_reports() and not (is_replaced or is_barred)

    def awaits(self, member: Participant) -> int:
        """The size of the secure cohort that needs this device for another stage, if there is one."""
        opening = self.current or next(reversed(self.openings.values()), None)
        if not opening:
            return 0
        seat = opening.seats.get(member.index)
        if seat and seat.report:
            return opening.terms.goal if seat.is_good and opening.terms.has_sequel else 0
        is_due = opening.terms.stage > 1 and opening.closed is None and member.index in (opening.invitees or ())
        return opening.terms.goal if is_due else 0

    def _related(self, opening: Opening) -> list[Opening]:
        """The openings whose reports make one round."""
        return [one for one in self.openings.values() if one.terms.flow] if opening.terms.flow else [opening]

    def _free_seats(self, opening: Opening) -> int:
        terms, related = opening.terms, self._related(opening)
        good, working = sum(one.good for one in related), sum(len(one.working) for one in related)
        return 0 if good >= terms.goal else terms.seats - working - (0 if terms.flow else good)

    def _settle_flow(self, terms: OpeningTerms) -> None:
        """Separation counts from the round that has used a result, which may be later than the one that asked."""
        assert terms.flow
        used = max((one.terms.flow.cursor for one in self.openings.values() if one.terms.flow), default=0)
        for one in self.openings.values():
            if one.terms.flow:
                one.good = sum(seat.is_good for seat in one.since(terms.flow.cursor))
                for seat in one.since(used):
                    if seat.is_good and (seat.sequence or 0) <= terms.flow.cursor and terms.eligibility:
                        member = self.members.listed[seat.client]
                        member.history = member.history._replace(last_turn=terms.eligibility.turn - 1)
                        self.members.save(member, f"it contributed to {one}")

    def _add(self, opening: Opening) -> None:
        self.openings[opening.id], terms = opening, opening.terms
        self._save(opening)
        loop, task = terms.call.moment[1], terms.call.task
        funnel = Funnel(
            time=tables.now(), loop=loop, round=opening.round, task=task, stage=terms.stage, goal=terms.goal
        )
        heading = funnel.model_dump_json(exclude_defaults=True)
        self._batch_writer.put(
            tables.funnels, job=self._job, number=opening.number, opening=opening.id, heading=heading
        )

    def _file(self, opening: Opening, seat: Seat) -> None:
        opening.working.pop(seat.client, None)
        opening.reports.append(seat)
        opening.done.add(seat.client)
        opening.good += seat.is_good

    def _dismiss(self, opening: Opening) -> None:
        for client in opening.working:
            self._lose(opening, self.members.listed[client], "late", f"it was still at work when {opening} was over")
        opening.working.clear()

    def _lose(self, opening: Opening, member: Participant, what: str, remark: str) -> None:
        self._batch_writer.count(opening.id, what)
        self.members.save(member, remark)

    def _count_once(self, opening: Opening, counted: set[int], member: Participant, what: str) -> None:
        self._batch_writer.count(opening.id, what, member.index not in counted)
        counted.add(member.index)

    def _next(self) -> int:
        self._sequence += 1
        return self._sequence

    def _save(self, opening: Opening) -> None:
        row = {"id": opening.id, "job": self._job, "number": opening.number, "closed": opening.closed}
        self._batch_writer.put(tables.openings, **row, terms=opening.terms.model_dump_json())

    def _save_seat(self, opening: Opening, seat: Seat) -> None:
        row = {name: getattr(seat, name) for name in ("client", "ticket", "state", "sequence", "refused")}
        self._batch_writer.put(
            tables.seats, opening=opening.id, report=seat.report and seat.report.model_dump_json(), **row
        )


def _content(terms: OpeningTerms) -> str:
    return terms.model_dump_json(exclude={"call": {"keeps", "is_secret"}})


def _bar(opening: Opening, member: Participant) -> Policy | None:
    is_counted = opening.terms.counts_seats and member.index in opening.seats
    return None if is_counted else member.bar(opening.terms.eligibility)


def _number(opening: Opening) -> int:
    return opening.terms.flow.number if opening.terms.flow else 0
