"""What privacy does to one client's result. Its weight and metrics would leak, so they never leave the client."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from covey.core.values import codec
from covey.core.values.arrays import Array, dtype_named, is_integral
from covey.core.values.nested import Value, Where, locate
from covey.federated.aggregate.differences import Differences, dotted, norm
from covey.federated.aggregate.layout import flatten
from covey.federated.client import Result
from covey.federated.exchange.keystream import add_noise, derive
from covey.federated.privacy.frozen import floored
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext
from covey.federated.transforms.validation import Refused
from covey.federated.weights.frozen_norms import holding_statistics


def protected(context: TransformContext, frozen: Sequence[Where]) -> Differences:
    """Every leaf but the frozen ones and the model's integers. A step counter would use up the whole norm."""
    fixed = set(frozen)

    def is_protected(where: Where, dtype: str) -> bool:
        return where not in fixed and not (is_integral(dtype) and where in context.origin)

    return Differences(context.like, context.origin, is_protected)


def unmoved(context: TransformContext, frozen: Sequence[Where]) -> dict[Where, Value]:
    """What stands for the leaves that are not protected: the model's own, or zeros where results are changes."""
    arrays = dict(context.origin)
    for where in frozen:
        dtype, shape = context.like.leaves[where]
        arrays[where] = np.array(np.broadcast_to(arrays.get(where, 0), shape), dtype_named(dtype))
    return arrays


def clip(vector: Array, bound: float) -> bool:
    """Scale a vector down to a norm of `bound`, and say whether it was within that already."""
    if not np.isfinite(vector).all():
        raise Refused("sent an update that is too large to clip")
    length = norm(vector)
    if length > bound:
        with np.errstate(under="ignore"):
            vector *= bound / length * (1 - 2**-40)  # rounding must not take it over
    return length <= bound


def _has_changed(found: Value, sent: Value) -> bool:
    """A task may hold a frozen weight in 16 bits and send it back rounded, which is no change."""
    if np.all(found == sent):
        return False
    return not np.allclose(np.asarray(found, np.float64), np.asarray(sent, np.float64), rtol=2**-8, atol=2**-24)


@dataclass(frozen=True)
class _PrivateStep(Transform):
    """Nothing that a task does to the `frozen` arrays reaches the result."""

    _: KW_ONLY
    frozen: Sequence[Where] = ()
    assumed: Sequence[Where] = ()

    def _value(self, inner: Inner, context: TransformContext) -> Value:
        """Run the task. One that trains what the server takes for frozen would work in vain, so it is refused."""
        with holding_statistics([dotted(where) for where in self.frozen]):
            value = context._checked_as_sent(inner()).value
        flat = flatten(value)
        for where in self.assumed:
            if _has_changed(flat[where], context.origin.get(where, 0)):
                raise Refused(
                    f"changed {locate(where)}, which is frozen or a buffer in the server's model. Run a frozen "
                    "layer in eval mode, or name the array in the privacy option unfrozen=[...] to train it under "
                    "noise, or in frozen=[...] to keep it as it is"
                )
        return value


@dataclass(frozen=True)
class Clip(_PrivateStep):
    """Gives the clipped update, and after it +1/2 if that needed no clipping, or else -1/2."""

    bound: float

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        return Result(self._value(inner, context))

    def receive(self, result: Result, context: TransformContext) -> Result:
        vector = protected(context, self.frozen).of(context.checked(result).value)
        within = clip(vector, self.bound)
        return Result(np.append(vector, within - 0.5))


@dataclass(frozen=True)
class Perturb(_PrivateStep):
    """Gives the model moved by the clipped update and this client's own noise."""

    bound: float
    deviation: float
    charge: int
    variances: Sequence[Where] = ()  # to be kept positive in this one result

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        differences = protected(context, self.frozen)
        vector = differences.of(self._value(inner, context))
        clip(vector, self.bound)
        given = client.member.config.get("privacy_key")
        secret = client.store.secret(client.index) if given is None else str(given).encode()
        # A retry of the same update gets the same noise, which cannot be averaged away. Any other update
        # gets other noise, which cannot be subtracted away.
        key = derive(secret, "noise", client.index, self.charge, self.deviation, codec.digest(vector))
        add_noise(vector, key, self.deviation)
        noisy = differences.applied(vector, unmoved(context, self.frozen))
        return Result(floored(noisy, self.variances, self.deviation))

    def receive(self, result: Result, context: TransformContext) -> Result:
        return Result(result.value)
