"""The `Client` that a task gets in a run, and the stores behind it."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.core.errors import UsageError
from covey.core.examples import ExampleSource
from covey.core.values import codec, nested
from covey.core.values.nested import Value
from covey.federated.client import Client, Result
from covey.federated.position import RunPosition
from covey.federated.transforms.validation import Refused

_MEMORY = "\0covey"  # the key under which the transforms' memory is stored with the app's state


class CohortMember(NamedTuple):
    """One client of a cohort."""

    client: int
    name: str
    config: Mapping[str, Any]
    version: bytes | None
    parcel: bytes | None = None  # what the server has sent to this client alone
    library: ExampleSource | None = None  # a node's collections, in place of those that the config names


class ClientStorage(Protocol):
    """Where clients keep things: a folder, a state that has versions, and a vault, where a write is never undone."""

    def load(self, version: bytes | None) -> Value:
        """The state that has this version, or an empty one for None."""

    def save(self, state: Value, digest: bytes) -> bytes:
        """Store a state, and return its version."""

    def withdraw(self, client: int, name: str) -> Value:
        """Read a value from a client's vault, or None if it has none of that name."""

    def deposit(self, client: int, name: str, value: Value) -> None:
        """Write a value to a client's vault."""

    def secret(self, client: int) -> bytes:
        """The client's own secret, which stays the same throughout the run."""

    def make_out(self, folder: Path) -> None:
        """Create a client's folder, if it is not there."""


class StateLost(UsageError):
    """A client's stored state cannot be read. That is the disk's fault, so the run stops, and drops no client."""


class CalledClient(Client):
    """The `Client` of one call. It works out `seed`, `rng` and `state` only if the task asks for them."""

    is_noise_secret = False  # the global generators have been filled from a node's secret, and must not be seeded

    def __init__(
        self, member: CohortMember, count: int, position: RunPosition, store: ClientStorage, outs: Path
    ) -> None:
        self.name = member.name
        self.index = member.client
        self.count = count
        self.round = position.round
        self.config = copy.deepcopy(dict(member.config)) if member.config else {}
        self.member = member
        self.store = store
        self._position = position
        self._outs = outs

    @cached_property
    def seed(self) -> int:  # type: ignore[override]
        return int(self._position.client_entropy(self.index).spawn(1)[0].generate_state(1)[0])

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self._position.client_entropy(self.index))

    @cached_property
    def state(self) -> dict[str, Any]:  # type: ignore[override]
        return {key: value for key, value in self._stored.items() if key != _MEMORY}

    @cached_property
    def memory(self) -> dict[str, Any]:
        return dict(self._stored.get(_MEMORY, {}))

    @cached_property
    def _stored(self) -> dict[str, Any]:
        try:
            stored = dict(self.store.load(self.member.version))
        except Exception as error:
            raise StateLost(f"cannot read the stored state of client {self.name!r}: {error}") from None
        self._digest = codec.digest(stored)
        return stored

    @cached_property
    def _out(self) -> Path:  # type: ignore[override]
        folder = self._outs / out_folder(self.name)
        self.store.make_out(folder)
        return folder

    @property
    def _library(self) -> ExampleSource:
        return self.member.library or super()._library

    def keeping_correction(self, inner: Callable[[], Result]) -> Result:
        """Call `inner`, where a correction that is set comes before the present one, and not in its place."""
        own, outer = self.correction, self._outer_corrections
        self.correction, self._outer_corrections = None, (own, *outer) if own else outer
        try:
            return inner()
        finally:
            self.correction, self._outer_corrections = own, outer

    def plain_state(self, discreet: bool) -> tuple[dict[str, Any], bytes] | None:
        """The state to be saved, with its digest, or None if it is as it was."""
        if "state" not in vars(self) and "memory" not in vars(self):
            return None
        if not isinstance(self.state, Mapping):
            raise Refused(f"replaced client.state with a {type(self.state).__name__}; it must stay a dict")
        state = dict(_storable(self.state, "client.state", discreet))
        if self.memory:
            state[_MEMORY] = _storable(self.memory, "a transform's memory", discreet)
        digest = codec.digest(state)
        return None if digest == self._digest else (state, digest)


def _storable(value: object, holder: str, discreet: bool) -> Value:
    try:
        return nested.plain(value)
    except nested.UnsupportedValue as error:
        found = "something that is not an array, bytes or JSON" if discreet else error
        raise Refused(f"left in {holder} {found}") from None


def out_folder(client: str) -> str:
    """The name of a client's folder: its own name, escaped so that it is one visible part of a path."""
    folder = client.replace("%", "%25").replace("/", "%2F")
    return folder.replace(".", "%2E", 1) if folder.startswith(".") else folder
