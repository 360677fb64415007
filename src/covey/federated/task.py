"""Functions that run on clients, and calls to them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec

from covey.core.errors import UsageError
from covey.core.values.nested import UnsupportedValue, Value, plain
from covey.federated.client import Client, Result
from covey.federated.weights import roles

if TYPE_CHECKING:
    from covey.federated.transforms.chain import Transform

P = ParamSpec("P")


@dataclass(frozen=True)
class Call:
    """A task with its arguments, for `run.gather`."""

    task: str
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    steps: tuple["Transform", ...] = ()  # the transforms of a strategy or a study, the innermost first
    widens: bool = False  # the results' 16-bit floats are combined in float32


class Task(Generic[P]):
    """A function that `@app.task` has marked. `bind` prepares it for clients, and it can still be called directly."""

    def __init__(self, function: Callable[Concatenate[Client, P], Result]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self._is_seeded = True  # False for a task that seeds the global generators itself

    def __call__(self, client: Client, *args: P.args, **kwargs: P.kwargs) -> Result:
        token = roles.in_task.set(True)
        try:
            return self.function(client, *args, **kwargs)
        finally:
            roles.in_task.reset(token)

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> Call:
        """Fix the arguments that come after `client`."""
        try:
            self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            takes = ", ".join(list(self._signature.parameters)[1:]) or "nothing"
            raise UsageError(f"{self.name}.bind(): {error}; after the client it takes: {takes}") from None
        try:
            return Call(self.name, tuple(plain(arg) for arg in args), plain(kwargs))
        except UnsupportedValue as error:
            raise UsageError(f"{self.name}.bind() was given {error}") from None

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.function,)
