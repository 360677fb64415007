"""Recording a job's arguments and data, and refusing to resume it with others."""

import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from covey.core.secrets import arguments
from covey.core.secrets.redaction import Redactor, is_secret
from covey.core.secrets.secret_finder import SecretFinder, hide_urls
from covey.core.storage import files, places, remote
from covey.protocol.job_files import data_listing
from covey.protocol.job_files.data_listing import Listing
from covey.protocol.parameters import FILE, JobParameters

_LOOK_SECONDS = 0.2


class ParameterRecord:
    """The parameters of a job that is about to start, with the data as it is now on this machine.

    `given` has the job's options, and `out` is its folder here, if it has one. `sent` are the files that go with a job
    whose own writes cannot be watched; of the files that its arguments name, only those count.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        secrets: Mapping[str, str],
        out: Path | None,
        *,
        sent: Collection[Path] | None = None,
        directory: Path = Path(),
    ) -> None:
        self._out = out.resolve() if out else None
        self._sent = None if sent is None else {path.resolve() for path in sent}
        words, hyperparameters = given.get("args", ()), given.get("hyperparameters", {})
        # Not even a digest is kept of a secret.
        finder = SecretFinder()
        variables, hyperparameters = finder.settings(given.get("env", {})), finder.settings(hyperparameters)
        known = [*secrets.values(), *(value for name, value in given.get("env", {}).items() if is_secret(name, value))]
        mask = Redactor(known).whole
        recorded = arguments.recorded(words, known)
        recorded |= {f"the variable {name}": [arguments.digest(mask(value))] for name, value in variables.items()}
        texts = {name: mask(_as_text(value)) for name, value in hyperparameters.items()}
        recorded |= {f"the hyperparameter {name}": [arguments.concealed(text)] for name, text in texts.items()}

        self._listers: dict[str, Callable[[], Listing]] = {}
        self._directory, self._folders = directory.absolute(), dict[str, Path]()
        for name, place in given.get("inputs", {}).items():
            folder = remote.local_path(place) if "://" in place else places.expanded(place).absolute()
            is_here = folder and folder.is_dir()
            recorded[f"the input {name}"] = [] if is_here else [arguments.concealed(mask(hide_urls(place)))]
            if folder and is_here:
                self._listers[f"the input {name}"] = partial(self._list_input, folder)
                self._folders[f"the input {name}"] = folder
        self._listings = {name: lister() for name, lister in self._listers.items()}
        for text in _possible_paths([*words, *variables.values(), *texts.values()]):
            lister = partial(self._list_named, str(self._directory / places.expanded(text)))
            listing = lister() if text == mask(text) else []
            if listing:
                self._listers[text], self._listings[text] = lister, listing
        self.parameters = JobParameters(
            recorded, {name: data_listing.digest(one) for name, one in self._listings.items()}
        )

    def check(self, out: Path) -> None:
        """Raise `UsageError` if the folder is that of a job with other parameters."""
        with files.using(out), suppress(FileNotFoundError):
            self.check_against((out / FILE).read_bytes(), out)

    def check_against(self, recorded: bytes, holder: object) -> None:
        """Raise `UsageError` if this is the record of other parameters. `holder` is the folder or the job that has it.

        What that job is known to write is left out of this record too, as this one may be killed before that shows.
        """
        before = JobParameters.decode(recorded, holder)
        self._listings = {name: listing for name, listing in self._listings.items() if name in before.data}
        data = {name: self.parameters.data[name] for name in self._listings}
        first_files = {name: keys for name, keys in before.first_files.items() if name in data}
        for name, keys in first_files.items():
            known = set(keys)
            self._listings[name] = [entry for entry in self._listings[name] if self._key(name, entry[0]) in known]
            data[name] = data_listing.digest(self._listings[name])
        self.parameters = replace(self.parameters, data=data, first_files=first_files)
        self.parameters.check_against(recorded, holder)

    def watch(self, has_ended: Callable[[float], bool]) -> threading.Thread:
        """Keep the record true while a job runs on this machine. `has_ended` waits so many seconds for its end.

        An argument may name a log or a snapshot that the job writes, and a job may put a cache among its inputs.
        """

        def look_until_the_end() -> None:
            pause, is_last = _LOOK_SECONDS, False
            while self._listings and not is_last:
                is_last = has_ended(pause)
                began = time.monotonic()
                with suppress(OSError):
                    self._take_in_writes(is_last=is_last)
                pause = max(_LOOK_SECONDS, (time.monotonic() - began) * data_listing.PAUSE_FACTOR)

        thread = threading.Thread(target=look_until_the_end, daemon=True)
        thread.start()
        return thread

    def _take_in_writes(self, *, is_last: bool) -> None:
        """What has changed is compared no more. A folder that has only gained files is recorded with them at the end.

        Until then only its first files count, since a kill may come between a write and our next look.
        """
        data, first_files = dict(self.parameters.data), dict(self.parameters.first_files)
        for name, first in list(self._listings.items()):
            now = self._listers[name]()
            if not set(first) <= set(now):
                del self._listings[name], data[name]
            elif now != first and is_last:
                data[name] = data_listing.digest(now)
            elif now != first and name not in first_files:
                first_files[name] = [self._key(name, path) for path, _, _ in first]
        first_files = {name: keys for name, keys in first_files.items() if name in data and not is_last}
        latest = replace(self.parameters, data=data, first_files=first_files)
        if self._out and latest != self.parameters:
            latest.write(self._out)
            self.parameters = latest

    def _key(self, name: str, path: Path) -> int:
        """It stays the same when an input moves."""
        return zlib.crc32(os.fsencode(os.path.relpath(path, self._folders.get(name, self._directory))))

    def _list_input(self, folder: Path) -> Listing:
        own = self._out.relative_to(folder.resolve()) if self._out and folder.resolve() in self._out.parents else None
        paths = data_listing.walk(folder)
        return data_listing.listed(path for path in paths if not (own and path.is_relative_to(folder / own)))

    def _list_named(self, name: str) -> Listing:
        paths = data_listing.named_by(name, self._out) if self._sent is None or self._sent else ()
        return data_listing.listed(path for path in paths if self._sent is None or path.resolve() in self._sent)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _possible_paths(words: Sequence[str]) -> list[str]:
    """Each word, and the value in one such as `--data=rows.csv`."""
    texts = {text for word in words for text in (word, word.partition("=")[2])}
    return sorted(text for text in texts if text.isprintable() and 0 < len(text) <= 4096)
