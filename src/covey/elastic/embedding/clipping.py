"""Clipping the gradients of parameters and of tables together."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from covey.core.errors import UsageError
from covey.core.text.checks import number
from covey.elastic.embedding.table import GrowingEmbedding
from covey.elastic.training.sharding.dtensors import is_dtensor


def clip_grad_norm_(model: Any, max_norm: float, *, scaler: Any = None) -> float:
    """Clip gradients by their Euclidean norm as torch's function does, those of tables too. Every rank has to call it.

    Args:
        model: A module or a table, or a list of them.
        max_norm: The most that the norm of all their gradients together may be.
        scaler: The script's `GradScaler`, if there is one. Call `scaler.unscale_(optimizer)` first.

    Returns:
        The norm before clipping.
    """
    models = list(model) if isinstance(model, Iterable) and not isinstance(model, torch.nn.Module) else [model]
    if not (models and all(isinstance(one, torch.nn.Module) for one in models)):
        raise UsageError("give elastic.clip_grad_norm_ the model itself, since its parameters leave out its tables")
    most = math.inf if max_norm == math.inf else number("max_norm", max_norm, least=0)
    whole = torch.nn.ModuleList(models)
    tables = [one for one in whole.modules() if isinstance(one, GrowingEmbedding)]
    gradients = [weight.grad for weight in whole.parameters() if weight.grad is not None]
    norms = [torch.linalg.vector_norm(gradient) for gradient in gradients]  # `get_total_norm` needs torch 2.6
    dense = torch.linalg.vector_norm(torch.stack([one.to(norms[0].device) for one in norms] or [torch.zeros(())]))
    dense = dense.full_tensor() if is_dtensor(dense) else dense
    norm = math.hypot(dense.item(), *(table._gradient_norm(scaler) for table in tables))
    factor = most / (norm + 1e-6)
    if factor < 1:
        for gradient in gradients:
            gradient.mul_(factor)
        for table in tables:
            table._pending.scale(factor)
    return norm
