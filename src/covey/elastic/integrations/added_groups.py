"""Parameter groups that hooks add to an optimiser, as they do for a backbone that they unfreeze."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.core.errors import UsageError


class AddedGroups:
    """Adds them again after a restart. It has to be restored before the optimisers, whose state dicts need them."""

    def __init__(self, model: Any, optimizers: Sequence[Any]) -> None:
        self._model, self._optimizers = model, optimizers
        self._as_made = [len(optimizer.param_groups) for optimizer in optimizers]
        self._restored: set[int] = set()  # the ids of the parameters in the groups that this has added

    def state_dict(self) -> dict[str, Any]:
        """Return, for each optimiser, the names of the parameters in each group that was added to it."""
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        added = [one.param_groups[first:] for one, first in zip(self._optimizers, self._as_made, strict=True)]
        try:
            return {"names": [[[names[id(one)] for one in group["params"]] for group in groups] for groups in added]}
        except KeyError:
            raise UsageError(
                "a hook has given an optimiser a parameter that is not the model's, so a restart would lose it; "
                "make it an attribute of the model in __init__"
            ) from None

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Add the groups that the optimisers lack."""
        weights = dict(self._model.named_parameters())
        for optimizer, first, groups in zip(self._optimizers, self._as_made, saved["names"], strict=True):
            for names in groups[len(optimizer.param_groups) - first :]:
                optimizer.add_param_group({"params": [weights[name] for name in names]})
                self._restored.update(id(weights[name]) for name in names)
                self._ignore_repeats(optimizer)

    def _ignore_repeats(self, optimizer: Any) -> None:
        """A restart runs the hook for the start of the epoch again, which may be the one that added the group."""

        def add_unless_restored(group: dict[str, Any]) -> None:
            given = group["params"]
            members = [given] if hasattr(given, "requires_grad") else list(given)
            ids = {id(one[1] if isinstance(one, tuple) else one) for one in members}
            if not (ids and ids <= self._restored):
                type(optimizer).add_param_group(optimizer, group | {"params": members})

        optimizer.add_param_group = add_unless_restored
