"""The record of a job's arguments and data, which lies beside its outputs so that a resume can tell a change."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from covey.core.console.terminal import printable
from covey.core.errors import Damaged, UsageError, sample
from covey.core.secrets import arguments
from covey.core.storage import files
from covey.protocol import stored_files

FORMAT = 1
FILE = ".covey-parameters"
_REMEDY = "Add --force to go on from it anyway, or choose another --out"


@dataclass(frozen=True)
class JobParameters:
    """What a job was given. It has no text of the user's but names: values are numbers or digests."""

    arguments: dict[str, list[str]]  # by flag, and so too its hyperparameters and variables
    data: dict[str, str]  # a digest of each input and of each file that an argument names, unless the job writes it
    # For each of those that the job was still adding files to: CRCs of the paths of the files that the digest is of.
    first_files: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def decode(cls, recorded: bytes, out: object) -> Self:
        """Read the content of the file in `out`. Raises `UsageError` if it cannot be read."""
        try:
            fields = stored_files.decode_index(recorded, f"{out}/{FILE}, the record of that run's arguments,")
        except Damaged as error:
            raise UsageError(f"{error}. {_REMEDY}") from None
        if fields.pop("format") > FORMAT:
            raise UsageError(f"a newer Covey has written to {out}; upgrade Covey here")
        return cls(**fields)

    def encode(self) -> bytes:
        """The content of the file."""
        return stored_files.encode_index({"format": FORMAT, **asdict(self)})

    def write(self, out: Path) -> None:
        """Record the parameters in a folder of outputs."""
        with files.replacing(out / FILE) as draft:
            draft.write_bytes(self.encode())

    def check_against(self, recorded: bytes, out: object) -> None:
        """Raise `UsageError` unless these are the parameters that the file in `out` has."""
        before = self.decode(recorded, out)
        changes = arguments.changes(before.arguments, self.arguments)
        changes += [f"{name} has changed" for name, now in self.data.items() if before.data.get(name, now) != now]
        if changes:
            raise UsageError(f"{out} holds a run with other arguments or data: {printable(sample(changes))}. {_REMEDY}")
