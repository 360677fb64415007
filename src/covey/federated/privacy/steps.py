"""What privacy does to one client's result. Its weight and metrics would leak, so they never leave the client."""

from dataclasses import dataclass

import numpy as np

from covey.core import codec
from covey.core.arrays import Array, is_integral
from covey.federated.called import CalledClient
from covey.federated.client import Result
from covey.federated.differences import Differences, norm
from covey.federated.keystream import add_noise, derive
from covey.federated.vetting import Refused
from covey.federated.wrapping import Basis, Inner, Step


def protected(basis: Basis) -> Differences:
    """Every leaf but the model's integers. A step counter would use up the whole norm, so it stays as it was sent."""
    return Differences(
        basis.like, basis.origin, lambda where, dtype: not (is_integral(dtype) and where in basis.origin)
    )


def clip(vector: Array, bound: float) -> bool:
    """Scale a vector down to a norm of `bound`, and say whether it was within that already."""
    if not np.isfinite(vector).all():
        raise Refused("sent an update that is too large to clip")
    if (length := norm(vector)) > bound:
        with np.errstate(under="ignore"):
            vector *= bound / length * (1 - 2**-40)  # rounding must not take it over
    return length <= bound


@dataclass(frozen=True)
class Clip(Step):
    """Gives the clipped update, and after it +1/2 if that needed no clipping, or else -1/2."""

    bound: float

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        return Result(basis.checked(inner()).value)

    def receive(self, result: Result, basis: Basis) -> Result:
        vector = protected(basis).of(basis.checked(result).value)
        within = clip(vector, self.bound)
        return Result(np.append(vector, within - 0.5))


@dataclass(frozen=True)
class Perturb(Step):
    bound: float
    deviation: float
    charge: int

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        differences = protected(basis)
        vector = differences.of(basis.checked(inner()).value)
        clip(vector, self.bound)
        given = client.member.config.get("privacy_key")
        secret = client.store.secret(client.index) if given is None else str(given).encode()
        # A retry of the same update gets the same noise, which cannot be averaged away. Any other update
        # gets other noise, which cannot be subtracted away.
        key = derive(secret, "noise", client.index, self.charge, self.deviation, codec.digest(vector))
        add_noise(vector, key, self.deviation)
        return Result(differences.applied(vector, basis.origin))

    def receive(self, result: Result, basis: Basis) -> Result:
        return Result(result.value)
