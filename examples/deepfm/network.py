"""DeepFM, and the measure by which it is judged.

Guo et al. (2017), "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction".
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from covey import elastic


class DeepFM(nn.Module):
    """The sum of a linear model, a factorisation machine and an MLP. The last two share their embeddings.

    It has no batch normalisation and no dropout, so a step does not depend on how its batch is shared among ranks.
    """

    def __init__(
        self, fields: Sequence[str], width: int, l2: float, hidden: Sequence[int] = (64, 32), **options
    ) -> None:
        super().__init__()
        # One look-up serves all fields. Products can learn rare ids by heart, so the factors are held back harder.
        options |= {"optimizer": "ftrl", "features": fields}
        self.linear = elastic.GrowingEmbedding(1, init_std=0, l2=l2 / 20, **options)
        self.factors = elastic.GrowingEmbedding(width, init_std=0.03, l2=l2, **options)
        self.mlp = nn.Sequential()
        for inputs, outputs in pairwise([len(fields) * width, *hidden]):
            self.mlp.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.mlp.append(nn.Linear(hidden[-1], 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """From (rows, fields) of raw ids to a logit for each row."""
        factors = self.factors(ids)
        # The dot products of all pairs of fields, in linear time (Rendle, 2010).
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        return self.linear(ids).sum((1, 2)) + pairs + self.mlp(factors.flatten(1)).squeeze(1)


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive scores above a negative, where a tie counts as half."""
    _, levels = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(levels, labels == 1), np.bincount(levels, labels == 0)
    return float(positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum()))
