"""Click files as a stream with a position, so that a restart need not read them again from their start."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from clicks import ClickFiles, Place
from delimited import DataError
from torch.utils.data import IterableDataset

WINDOW_CELLS = 1_000_000  # Rows are shuffled within a window of about so many ids.
TESTED_ROWS = 5_000_000  # A fifth of the first so many are held out.


class WindowStart(NamedTuple):
    place: Place = (0, 0)
    rows: int = 0  # How many come before.


class RowWindow(NamedTuple):
    start: WindowStart
    train: np.ndarray  # Each row is a label, and then the ids.
    test: np.ndarray
    following: WindowStart | None


class ClickStream(IterableDataset):
    """The training rows, in another order in each epoch. Only a window of them is in memory at a time."""

    def __init__(self, files: ClickFiles, seed: int) -> None:
        self.files, self.seed, self.epoch = files, seed, 0
        # It is kept, so a bad file is refused at once, and one that fits in a window is parsed only once.
        self._first = next(self._read(WindowStart()))
        if not self._first.following:
            check_labels(self._first.test[:, 0])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> "ClickIterator":
        return ClickIterator(self)

    def held_out(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for window in self.windows(WindowStart()):
            if window.start.rows >= TESTED_ROWS:
                return
            yield collate(window.test)

    def windows(self, start: WindowStart | None) -> Iterator[RowWindow]:
        if start == self._first.start:
            yield self._first
            start = self._first.following
        if start:
            yield from self._read(start)

    def _read(self, start: WindowStart) -> Iterator[RowWindow]:
        blocks, end = [], start
        for block, place in self.files.blocks(start.place):
            if sum(one.size for one in blocks) >= WINDOW_CELLS:
                yield self._window(start, blocks, end)
                blocks, start = [], end
            blocks.append(block)
            end = WindowStart(place, end.rows + len(block))
        if blocks:
            yield self._window(start, blocks, None)

    def _window(self, start: WindowStart, blocks: list[np.ndarray], following: WindowStart | None) -> RowWindow:
        rows = np.concatenate(blocks)
        is_test = np.random.default_rng([self.seed, start.rows]).permutation(len(rows)) < len(rows) // 5
        is_test[max(TESTED_ROWS - start.rows, 0) :] = False
        return RowWindow(start, rows[~is_test], rows[is_test], following)


class ClickIterator:
    """One epoch. Its position is a window, and how many of that window's rows have been given."""

    def __init__(self, stream: ClickStream) -> None:
        self._stream, self._epoch = stream, stream.epoch
        self._start, self._given = WindowStart(), 0
        self._rows = self._shuffled()

    def __iter__(self) -> "ClickIterator":
        return self

    def __next__(self) -> np.ndarray:
        return next(self._rows)

    def state_dict(self) -> dict[str, list[int]]:
        return {"position": [*self._start.place, self._start.rows, self._given]}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        file, line, rows, self._given = state["position"]
        self._start = WindowStart((file, line), rows)
        self._rows = self._shuffled()

    def _shuffled(self) -> Iterator[np.ndarray]:
        for window in self._stream.windows(self._start):
            if window.start != self._start:
                self._start, self._given = window.start, 0
            rng = np.random.default_rng([self._stream.seed, window.start.rows, self._epoch + 1])
            for row in window.train[rng.permutation(len(window.train))[self._given :]]:
                self._given += 1
                yield row


def collate(rows: list[np.ndarray] | np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of these rows, and their labels."""
    table = torch.from_numpy(np.array(rows))
    return table[:, 1:], table[:, 0].float()


def check_labels(labels: np.ndarray) -> None:
    if len(np.unique(labels)) < 2:
        raise DataError(
            f"the held-out fifth needs both labels, but it has {len(labels):,} rows, "
            f"{int(labels.sum()):,} of them positive; give more rows of each kind"
        )
