"""Predicting one or more numbers for each sample."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from sklearn.metrics import r2_score
from torch import Tensor, nn

from fitvision.losses.weighting import Criterion, Weighted
from fitvision.structures import Batch


class Regression:
    """Targets are standardised floats, (N, outputs). Decoding restores the user's units."""

    def __init__(
        self, mean: np.ndarray, scale: np.ndarray, criterion: Criterion | None = None
    ) -> None:
        self.mean, self.scale = mean, scale
        self._mean, self._scale = torch.tensor(mean), torch.tensor(scale)
        self.criterion = criterion

    @functools.cached_property
    def loss(self) -> Weighted:
        return Weighted(nn.MSELoss() if self.criterion is None else self.criterion)

    def check_width(self, width: int) -> None:
        """Refuse a module whose outputs would be broadcast against the targets."""
        if width != len(self.mean):
            raise ValueError(
                f"The model gives {width} outputs, but y has {len(self.mean)} for each sample. "
                "Give its last layer that many, or pass a function that builds it from `n_outputs`."
            )

    def losses(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.loss(outputs, batch.targets, batch)}

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs * self._scale.to(outputs) + self._mean.to(outputs)

    def score(self, predictions: list[Tensor], targets: Any) -> float:
        predicted = torch.cat(predictions).cpu().numpy()
        if len(predicted) < 2 or not np.isfinite(predicted).all():
            return float("nan")
        return float(r2_score(targets * self.scale + self.mean, predicted))
