"""Transforms, which wrap a task to compress its result or correct its gradients, and the chain that runs them.

A transform holds both of its halves. `perform` runs on the client, around the task. `receive` runs where the result is
first trusted: in the server process, in a simulation's worker, or, in a secure exchange, on the client before the masks
go on. The chain travels as a third member of the call's arguments, so a node too old to know a transform fails the
task and never sends its result bare. Only the server writes a chain: nothing that a client sends names a class.
"""

import importlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from covey.core.console.terminal import clipped
from covey.core.console.tracebacks import users_line
from covey.core.errors import UsageError
from covey.core.secrets.masking import masked
from covey.core.values import codec, nested
from covey.core.values.nested import Value, Where
from covey.federated.aggregate.differences import find_origin
from covey.federated.aggregate.layout import Layout
from covey.federated.client import Result
from covey.federated.fleet import ExchangeTerms
from covey.federated.position import RunPosition
from covey.federated.transforms.round_trip import undo_cast
from covey.federated.transforms.validation import MAX_REASON, Refused, vet

if TYPE_CHECKING:
    from covey.federated.transforms.called_client import CalledClient

Inner: TypeAlias = Callable[[], Result]
# Makes the call that it is given last, to "perform" or "receive" of an app's transform, and watches what that keeps.
HookWatch: TypeAlias = Callable[["Transform", str, Inner], Result]

# The names are part of the protocol. The modules load on demand, since some need `cryptography`.
_MODULES = {
    "transforms.chain": ("CapWeight",),
    "eligibility": ("Screen", "Weigh"),
    "transforms.compression": ("Quantize", "TopK"),
    "strategies.drift": ("Proximal", "ControlVariates"),
    "strategies.fairness": ("Reweigh",),
    "privacy.transforms": ("Clip", "Perturb"),
    "secure.client": ("Advertise", "Share", "Mask", "Reveal"),
    "studies.analytics.summaries": ("Moments", "Counts", "CountsAndMoments"),
}
_APP_PREFIX = "app."  # before the name of an app's own transform, so that none can stand in for one of Covey's

# The classes that the running app has marked with `@app.transform`, by name.
app_transforms: ContextVar[Mapping[str, type["Transform"]]] = ContextVar("app_transforms")


@dataclass(frozen=True)
class TransformContext:
    """What both halves of a `Transform` know about the call. Covey makes it, and passes it to them.

    Example:
        result = context.checked(inner())
        update = get_update(context.model, result.value)
    """

    terms: ExchangeTerms  # their `like` is what the app expects of the task
    arguments: Value  # as they were before the task had them
    relative: bool

    @property
    def task(self) -> str:
        """The task's name."""
        return self.terms.task

    @cached_property
    def model(self) -> Value:
        """The model that was sent to the client, whatever the task has done to its copy. Its arrays are read-only."""
        # Noise is added to what a result has changed in this model, so a write to it would leave the client bare.
        return nested.map_leaves(_read_only, self.arguments[0][0])

    @property
    def like(self) -> Layout:
        """The layout that results must have."""
        assert self.terms.like
        return self.terms.like

    @cached_property
    def origin(self) -> Mapping[Where, Value]:
        """The arrays from which a result's update is measured. Empty if results are not relative to a model."""
        return find_origin(self.arguments, self.like) if self.relative else {}

    def checked(self, result: object, like: Value = None) -> Result:
        """Return the result with NumPy arrays in place of tensors, or raise `Refused` if it is malformed.

        Args:
            result: What `inner()` has returned, or what `receive` was given.
            like: A value with the names, shapes and dtypes that it must have. By default the exchange's `like=`,
                and then arrays of 16-bit floats come back as float32.
        """
        terms = self.terms
        if like is not None:
            layout = like if isinstance(like, Layout) else Layout(nested.plain(like), self.like.python_int)
            terms = replace(terms, like=layout)
        vetted = vet(result, terms)
        return Result(vetted.value, vetted.weight, vetted.metrics)

    def _checked_as_sent(self, result: object) -> Result:
        """As `checked`, but 16-bit floats stay so. A transform may have made float32 of them, which stays too."""
        if self.like.narrow:
            with suppress(Refused):
                return self.checked(result, self.like.narrow)
        return self.checked(result)


def _read_only(leaf: Value) -> Value:
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


@dataclass(frozen=True)
class Transform:
    """The part of an algorithm that runs on each client, around the task. A strategy gives it to `Round.gather`.

    A subclass is a frozen dataclass, marked with `@app.transform`. It travels as its name and its attributes, which
    hold arrays, bytes and JSON values. Each call gets a copy of it, and may not change that.

    Example:
        @app.transform
        @dataclass(frozen=True)
        class Shrink(Transform):
            factor: float

            def perform(self, inner, client, context):
                result = context.checked(inner())
                update = self.factor * get_update(context.model, result.value)
                return replace(result, value=apply_update(context.model, update, result.value))
    """

    def perform(self, inner: Inner, client: "CalledClient", context: TransformContext, /) -> Result:
        """Run on the client, and return the result to send. Clipping, noise, masks and compression come after it.

        Args:
            inner: Runs the task, inside the transforms that were listed before this one, and returns its result.
            client: The task's `Client`. Keep what must outlast the round in `client.memory`.
            context: The model that was sent, and the check for results.
        """
        return inner()

    def receive(self, result: Result, context: TransformContext, /) -> Result:
        """Run on each result before it is added up, and return what counts in its place. Not under `privacy=`.

        Args:
            result: What the client claims that `perform` returned. Raise `Refused` to leave it out of the round.
            context: As for `perform`.
        """
        return result

    def to_value(self) -> Value:
        """The form in which it travels: its name, and its fields."""
        given = attributes_of(self)
        if is_built_in(self):
            given = {field.name: given[field.name] for field in fields(self) if field.init}
        try:
            return wire_name(self), nested.plain(given)
        except nested.UnsupportedValue as error:
            raise UsageError(
                f"the fields of {type(self).__name__} travel to clients, and hold {error}. Make such an object in the "
                "hook, and keep what must outlast a round in its `memory`"
            ) from None

    @staticmethod
    def from_value(value: Value) -> "Transform":
        """Make the transform that `to_value` has described, from one of Covey's classes or of the running app's."""
        name, given = value
        if name.startswith(_APP_PREFIX):
            name = name.removeprefix(_APP_PREFIX)
            kind = app_transforms.get({}).get(name)
            if kind is None:
                raise Refused(f"has no transform {name!r} in its app; mark it with @app.transform, at the top level")
            made = object.__new__(kind)  # `__post_init__` has run on the server, and must not run twice
            for field, member in nested.copy(given).items():  # or a write to a field would reach the next client
                object.__setattr__(made, field, member)
            return made
        for module, names in _MODULES.items():
            if name in names:
                transform: Transform = getattr(importlib.import_module(f"covey.federated.{module}"), name)(**given)
                return transform
        raise Refused(f"runs a Covey that is too old for {name}")


def attributes_of(transform: Transform) -> dict[str, Any]:
    """All that the instance holds: its fields, which may be slots, and whatever else has been set on it."""
    named = (field.name for field in fields(transform))
    return {name: getattr(transform, name) for name in named if hasattr(transform, name)} | vars(transform)


def is_built_in(transform: Transform) -> bool:
    """Whether its class is one of Covey's, and not an app's own."""
    return type(transform).__module__.startswith("covey.")


def wire_name(transform: Transform) -> str:
    """The name under which a transform travels."""
    name = type(transform).__name__
    return name if is_built_in(transform) else _APP_PREFIX + name


def check_sendable(transform: object) -> None:
    """Raise `UsageError` unless clients can make this very transform again from its name and its fields."""
    if isinstance(transform, type):
        raise UsageError(f"a transform is given as an instance: write {transform.__name__}()")
    if not isinstance(transform, Transform):
        raise UsageError(f"a round is gathered with transforms, and a {type(transform).__name__} is no Transform")
    if is_built_in(transform):
        return
    kind, name = type(transform), type(transform).__name__
    marked = app_transforms.get({}).get(name)
    if marked is None:
        raise UsageError(f"the app has no transform {name!r}; mark it with @app.transform, outside the server function")
    if marked is not kind:
        raise UsageError(
            f"two transforms are named {name!r}, and the app has the other one. Rename one, or, if the class was "
            "defined again, make its instance again too"
        )
    if kind.perform is Transform.perform and kind.receive is Transform.receive:
        raise UsageError(f"{name} would do nothing; define perform(inner, client, context) or receive(result, context)")
    transform.to_value()


@dataclass(frozen=True)
class CapWeight(Transform):
    """Lowers a result's weight to `most`, for `max_weight=`."""

    most: float

    def receive(self, result: Result, context: TransformContext) -> Result:
        result = context.checked(result)
        return replace(result, weight=min(result.weight, self.most))


@dataclass(frozen=True)
class TransformChain:
    """All the transforms of one exchange, with what they need to know about its results."""

    steps: tuple[Transform, ...] = ()  # the innermost first
    like: Layout | None = None
    relative: bool = True
    cover: Transform | None = None  # a stage of secure aggregation, which hides the result from all the others

    def around(self, args: Value, kwargs: Value) -> Value:
        """The arguments of an exchange: the task's, and after them this chain, unless it has nothing to do."""
        if self.relative and not (self.steps or self.cover):
            return args, kwargs
        chain = {
            "steps": [step.to_value() for step in self.steps],
            "like": self.like and [self.like.outline(), self.like.python_int],
            "relative": self.relative,
            "cover": self.cover and self.cover.to_value(),
        }
        return args, kwargs, chain

    @classmethod
    def of(cls, arguments: Value) -> "TransformChain":
        """Read the chain from arguments that `around` has made."""
        given = arguments[2]
        like, cover = given["like"], given["cover"]
        steps = tuple(map(Transform.from_value, given["steps"]))
        return cls(steps, like and Layout.outlined(*like), given["relative"], cover and Transform.from_value(cover))

    def perform(
        self,
        run: Callable[..., Any],
        task: Callable[..., Any],
        client: "CalledClient",
        terms: ExchangeTerms,
        arguments: Value,
        is_trusted: bool,
        watch: HookWatch,
    ) -> Result:
        """Call `run` inside the transforms. It runs `task`, which is the app's own function.

        If the server takes results from here as they are, which `is_trusted` says, the receiving halves run here too.
        """
        context = self.context(terms, arguments)

        def call() -> Any:
            args, kwargs = nested.copy(arguments[:2])
            result = run(client, *args, **kwargs)
            if not isinstance(result, Result) and not all(map(is_built_in, self.steps)):
                vet(result, terms)  # which blames the task, before a transform passes this on
            return undo_cast(result, lambda: arguments, task) if self.relative and terms.position.round else result

        inner: Inner = call
        for step in self.steps:
            if is_built_in(step):
                inner = partial(step.perform, inner, client, context)
            else:
                perform = partial(step.perform, partial(client.keeping_correction, inner), client, context)
                inner = partial(_call_hook, step, "perform", perform, watch)
        if self.cover:
            return self.cover.perform(lambda: self._received(inner(), context, watch), client, context)
        return self._received(inner(), context, watch) if is_trusted else inner()

    def receive(self, result: Result, terms: ExchangeTerms, arguments: Value, watch: HookWatch) -> Result:
        """Run the receiving halves on a result that has come from another machine."""
        return result if self.cover else self._received(result, self.context(terms, arguments), watch)

    def _received(self, result: Result, context: TransformContext, watch: HookWatch) -> Result:
        for step in reversed(self.steps):
            if is_built_in(step):
                result = step.receive(result, context)
            elif self.cover:  # on the client, which decides how much it tells of an exception
                result = _call_hook(step, "receive", partial(step.receive, _own_copy(result, context), context), watch)
            else:
                result = _received_by_app(step, result, context, watch)
        return result

    def context(self, terms: ExchangeTerms, arguments: Value) -> TransformContext:
        """The context that the transforms get for this call."""
        terms = replace(terms, like=self.like, summation=None, wants_layout=self.like is not None)
        return TransformContext(terms, arguments, self.relative)


def names_apps_transform(arguments: Value) -> bool:
    """Whether the chain in these arguments has a transform of the app's own. No transform is made to find out."""
    return any(name.startswith(_APP_PREFIX) for name, _ in arguments[2]["steps"])


def _own_copy(result: Result, context: TransformContext) -> Result:
    """A result in one form, whether it has travelled or not: plain and finite, with arrays that may be written."""
    vetted = vet(result, replace(context.terms, like=None, wants_layout=False))
    return Result(nested.copy(vetted.value), vetted.weight, vetted.metrics)


def _call_hook(transform: Transform, hook: str, call: Inner, watch: HookWatch) -> Result:
    """Call a hook of an app's own transform, which is to blame if no `Result` comes back."""
    result: object = watch(transform, hook, call)
    if not isinstance(result, Result):
        found = "None" if result is None else f"a {type(result).__name__}"
        raise Refused(f"got {found} from {type(transform).__name__}.{hook}(), which must return a Result")
    return result


def _received_by_app(transform: Transform, result: Result, context: TransformContext, watch: HookWatch) -> Result:
    """Run an app's own `receive`. Whatever a client makes it raise costs the round only that client."""
    result = _own_copy(result, context)
    try:
        return _call_hook(transform, "receive", partial(transform.receive, result, context), watch)
    except Refused:
        raise
    except Exception as error:
        message = clipped(masked(str(error)).strip().partition("\n")[0], MAX_REASON)
        line = users_line(error)
        cause = type(error).__name__ + (f": {message}" if message else "") + (f" (at {line})" if line else "")
        raise Refused(f"sent what {type(transform).__name__} cannot read: {cause}") from None


def fingerprint(task: str, position: RunPosition, arguments: Value) -> bytes:
    """A digest of a call: its task, its place in the run, and every byte of its arguments."""
    return codec.digest((task, tuple(position), arguments))
