"""Whether epsilon covers a run: it does not once a client has been in exchanges both with and without `privacy=`.

Who is asked in which way is on disk before the task is sent, and is never undone.
"""

import logging
from collections.abc import Sequence

from covey.federated.journal import Journal
from covey.federated.journal.run_folder import RunFolder, writing
from covey.federated.journal.schema import PROTECTED, UNPROTECTED

logger = logging.getLogger("covey")

_ANYONE = ""  # in place of a name, for a cohort that is drawn from all clients


class PrivacyCoverage:
    """Records which clients have been asked with privacy, and which without. `names` are the run's clients'."""

    def __init__(self, folder: RunFolder, names: Sequence[str]) -> None:
        self._folder = folder
        self._names = names
        self._asked = {prefix: folder.journal.recall_all(prefix) for prefix in (PROTECTED, UNPROTECTED)}
        self.why_no_epsilon = _why(self._asked[PROTECTED], self._asked[UNPROTECTED])

    def record(self, task: str, clients: Sequence[int] | None, is_private: bool) -> None:
        """Call it before a task is sent to these clients. None stands for a cohort that anyone may be in."""
        prefix = PROTECTED if is_private else UNPROTECTED
        asked = self._asked[prefix]
        if self.why_no_epsilon or _ANYONE in asked:
            return
        names = [_ANYONE] if clients is None else [self._names[client] for client in clients]
        new = {name: task for name in names if name not in asked}
        if new:
            with writing(self._folder.path):
                self._folder.journal.record_all({prefix + name: task for name in new})
            asked |= new
            self.why_no_epsilon = _why(self._asked[PROTECTED], self._asked[UNPROTECTED])
            if self.why_no_epsilon:
                logger.warning("this run has no epsilon: %s", self.why_no_epsilon)


def why_no_epsilon(journal: Journal) -> str | None:
    """A sentence on why the run has no finite epsilon, if an exchange without privacy is the reason."""
    return _why(journal.recall_all(PROTECTED), journal.recall_all(UNPROTECTED))


def _why(protected: dict[str, str], unprotected: dict[str, str]) -> str | None:
    """Both give, for each client's name, the first task that it was asked for in that way."""
    for name, task in sorted(unprotected.items()) if protected else ():
        if name == _ANYONE or name in protected or _ANYONE in protected:
            return f"the same clients also answered {task or 'a task'} without privacy=, so the run has no guarantee"
    return None
