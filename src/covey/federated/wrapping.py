"""Steps that wrap a task, such as compressing its result or correcting its gradients.

A step holds both of its halves. `perform` runs on the client, around the task. `receive` runs where
the result is first believed: in the leader, in a simulation's worker, or, in a secure exchange, on the
client before the masks go on. The steps travel as a third member of the call's arguments, so a node
too old to know them fails the task and never sends its result bare.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

from covey.core import codec, values
from covey.core.values import Value, Where
from covey.federated.client import Result
from covey.federated.differences import find_origin
from covey.federated.fleet import Terms
from covey.federated.layout import Layout
from covey.federated.moment import Moment
from covey.federated.round_trip import undo_cast
from covey.federated.vetting import Refused, vet

if TYPE_CHECKING:
    from covey.federated.called import CalledClient

Inner: TypeAlias = Callable[[], Result]

# The names are part of the protocol. The modules load on demand, since some need `cryptography`.
_MODULES = {
    "wrapping": ("CapWeight",),
    "eligibility": ("Screen", "Weigh"),
    "compression": ("Quantize", "TopK"),
    "strategies.drift": ("Proximal", "ControlVariates"),
    "strategies.fairness": ("Reweigh",),
    "privacy.steps": ("Clip", "Perturb"),
    "secure.client": ("Advertise", "Share", "Mask", "Reveal"),
    "analytics.summaries": ("Moments", "Counts"),
}


@dataclass(frozen=True)
class Basis:
    """What both halves of a step know about the call."""

    terms: Terms  # their `like` is what the app expects of the task
    arguments: Value  # as they were before the task had them
    relative: bool

    @property
    def like(self) -> Layout:
        assert self.terms.like
        return self.terms.like

    @cached_property
    def origin(self) -> Mapping[Where, Value]:
        return find_origin(self.arguments, self.like) if self.relative else {}

    def checked(self, result: object, like: Layout | None = None) -> Result:
        """Raise `Refused`, or give the result in plain form."""
        vetted = vet(result, replace(self.terms, like=like) if like else self.terms)
        return Result(vetted.value, vetted.weight, vetted.metrics)


@dataclass(frozen=True)
class Step:
    """Its fields are values, so that it can travel."""

    def perform(self, inner: Inner, client: "CalledClient", basis: Basis) -> Result:
        return inner()

    def receive(self, result: Result, basis: Basis) -> Result:
        return result

    def to_value(self) -> Value:
        return type(self).__name__, values.plain({field.name: getattr(self, field.name) for field in fields(self)})

    @staticmethod
    def from_value(value: Value) -> "Step":
        name, given = value
        for module, names in _MODULES.items():
            if name in names:
                step: Step = getattr(importlib.import_module(f"covey.federated.{module}"), name)(**given)
                return step
        raise Refused(f"runs a Covey that is too old for {name}")


@dataclass(frozen=True)
class CapWeight(Step):
    most: float

    def receive(self, result: Result, basis: Basis) -> Result:
        result = basis.checked(result)
        return replace(result, weight=min(result.weight, self.most))


@dataclass(frozen=True)
class Wrapping:
    steps: tuple[Step, ...] = ()  # the innermost first
    like: Layout | None = None
    relative: bool = True
    cover: Step | None = None  # a stage of secure aggregation, which hides the result from all other steps

    def around(self, args: Value, kwargs: Value) -> Value:
        """The arguments of an exchange."""
        if self.relative and not (self.steps or self.cover):
            return args, kwargs
        wrapping = {
            "steps": [step.to_value() for step in self.steps],
            "like": self.like and [self.like.outline(), self.like.python_int],
            "relative": self.relative,
            "cover": self.cover and self.cover.to_value(),
        }
        return args, kwargs, wrapping

    @classmethod
    def of(cls, arguments: Value) -> "Wrapping":
        given = arguments[2]
        like, cover = given["like"], given["cover"]
        steps = tuple(map(Step.from_value, given["steps"]))
        return cls(steps, like and Layout.outlined(*like), given["relative"], cover and Step.from_value(cover))

    def perform(
        self,
        run: Callable[..., Any],
        task: Callable[..., Any],
        client: "CalledClient",
        terms: Terms,
        arguments: Value,
        believed: bool,
    ) -> Result:
        """Call `run` inside the steps. It runs `task`, which is the app's own function."""
        basis = self.basis(terms, arguments)

        def call() -> Any:
            args, kwargs = values.copy(arguments[:2])
            result = run(client, *args, **kwargs)
            return undo_cast(result, lambda: arguments, task) if self.relative and terms.moment.round else result

        inner: Inner = call
        for step in self.steps:
            inner = partial(step.perform, inner, client, basis)
        if self.cover:
            return self.cover.perform(lambda: self._received(inner(), basis), client, basis)
        return self._received(inner(), basis) if believed else inner()

    def receive(self, result: Result, terms: Terms, arguments: Value) -> Result:
        """For a result that has come from another machine."""
        return result if self.cover else self._received(result, self.basis(terms, arguments))

    def _received(self, result: Result, basis: Basis) -> Result:
        for step in reversed(self.steps):
            result = step.receive(result, basis)
        return result

    def basis(self, terms: Terms, arguments: Value) -> Basis:
        terms = replace(terms, like=self.like, summation=None, wants_layout=self.like is not None)
        return Basis(terms, arguments, self.relative)


def fingerprint(task: str, moment: Moment, arguments: Value) -> bytes:
    """Names a call: its task, its place in the run, and every byte of its arguments."""
    return codec.digest((task, tuple(moment), arguments))
