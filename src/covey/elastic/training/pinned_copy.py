"""Copying tensors from a GPU to ordinary memory, through pinned memory and on a stream of its own."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

_STAGE_BYTES = 32 << 20


def copy_to_host(copies: Sequence[tuple[Any, Any]]) -> None:
    """Copy each CUDA tensor into its array of bytes. One stage is emptied while the GPU fills the other."""
    for device in {tensor.device for tensor, _ in copies}:
        stream, stages = _side_of(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        filling: tuple[Any, Any, Any] | None = None
        with torch.cuda.stream(stream):
            for number, (source, target) in enumerate(_slices([one for one in copies if one[0].device == device])):
                stage = stages[number % 2][: len(target)]
                stage.copy_(source, non_blocking=True)
                filled, filling = filling, (stream.record_event(), stage, target)
                if filled:
                    _empty(*filled)
        if filling:
            _empty(*filling)


@cache
def _side_of(device: Any) -> tuple[Any, Any]:
    return torch.cuda.Stream(device), torch.empty((2, _STAGE_BYTES), dtype=torch.uint8, device="cpu", pin_memory=True)


def _slices(copies: Sequence[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    for tensor, target in copies:
        source = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        for at in range(0, len(target), _STAGE_BYTES):
            yield source[at : at + _STAGE_BYTES], target[at : at + _STAGE_BYTES]


def _empty(event: Any, stage: Any, target: Any) -> None:
    event.synchronize()
    target[:] = stage.numpy()
