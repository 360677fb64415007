"""How the process of a node or device tells the coordinator apart from another that runs on a copy of its folder."""

import re
from typing import NamedTuple, Self

INSTANCE_HEADER = "Covey-Instance"
COPY_STATUS = 423  # the answer to a copy
_FORM = re.compile(r"([0-9a-z]{1,64})\.([0-9]{1,20})\.([0-9]{1,9})")


class Instance(NamedTuple):
    """One process of a node or device. It goes with each request, as `PLACE.STARTED.GENERATION`."""

    # Names the folder, on one machine between two boots. Its lock lets only one process run there at a time.
    place: str
    # Is greater for a later process in the same place.
    started: int
    # Of a device's folder: the next odd number in a new place, and the even one after once it has been let in there.
    # So a copy that was left behind has a lower one. It is 0 for a node.
    generation: int = 0

    def __str__(self) -> str:
        return f"{self.place}.{self.started}.{self.generation}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read a header's value. Return None if it has another form."""
        match = _FORM.fullmatch(text)
        return cls(match[1], int(match[2]), int(match[3])) if match else None
