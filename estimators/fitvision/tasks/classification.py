"""Choosing one class, or any number of labels, for each sample."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitvision.losses.weighting import Criterion, Weighted
from fitvision.structures import Batch


def _gathered_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Give each sample's loss. Under ``vmap`` torch's own runs in Python, along the short axis."""
    return -logits.T.contiguous().log_softmax(0).gather(0, targets[None])[0]


class Classification:
    """Targets are class indices, (N,), or for ``multilabel`` floats of 0 and 1, (N, labels).

    A module may have spare outputs, as when a fold lacks a class; the first ``n_classes`` count.
    With two classes it may have one, the logit of the second. ``squashed`` says that it ends in
    a softmax or sigmoid, which is then undone.
    """

    def __init__(
        self, n_classes: int, multilabel: bool, squashed: bool, criterion: Criterion | None = None
    ) -> None:
        self.n_classes, self.multilabel, self.squashed = n_classes, multilabel, squashed
        self.criterion, self.custom = criterion, criterion is not None
        self.stacked = False

    def for_stacks(self) -> Classification:
        """Give a twin that is quicker under ``vmap``."""
        twin = Classification(self.n_classes, self.multilabel, self.squashed, self.criterion)
        twin.stacked = True
        return twin

    @functools.cached_property
    def loss(self) -> Weighted:
        single = _gathered_cross_entropy if self.stacked else nn.CrossEntropyLoss()
        default = nn.BCEWithLogitsLoss() if self.multilabel else single
        return Weighted(default if self.criterion is None else self.criterion)

    def check_width(self, width: int) -> None:
        """Refuse a module with too few outputs, or for multi-label with any other number."""
        enough = width >= self.n_classes or (width, self.n_classes) == (1, 2)
        if not (width == self.n_classes if self.multilabel else enough):
            raise ValueError(
                f"The model gives {width} outputs, but y has {self.n_classes} "
                f"{'labels' if self.multilabel else 'classes'}. Give its last layer that many, "
                "or pass a function that builds it from `n_outputs`."
            )

    def _unsquashed(self, outputs: Tensor) -> Tensor:
        if not self.squashed:
            return outputs
        if self.multilabel or outputs.shape[1] == 1:
            return outputs.logit(eps=1e-7)
        return outputs.clamp(min=1e-30).log()

    def logits(self, outputs: Tensor) -> Tensor:
        """Give one logit for each class."""
        logits = self._unsquashed(outputs)
        if logits.shape[1] < self.n_classes:
            return torch.cat([torch.zeros_like(logits), logits], 1)
        return logits if logits.shape[1] == self.n_classes else logits[:, : self.n_classes]

    def losses(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        targets = batch.targets
        if not self.custom:
            outputs = self.logits(outputs)
        elif isinstance(self.loss.whole, nn.NLLLoss | nn.CrossEntropyLoss):
            logits = self.logits(outputs) if outputs.shape[1] == 1 else self._unsquashed(outputs)
            outputs = logits.log_softmax(1)
        elif outputs.shape[1] == 1 and not self.multilabel:
            targets = targets.to(outputs.dtype)[:, None]
        return {"loss": self.loss(outputs, targets, batch)}

    def log_probabilities(self, outputs: Tensor) -> Tensor:
        """Give the logarithm of :meth:`decode`, without underflow."""
        logits = self.logits(outputs)
        return F.logsigmoid(logits) if self.multilabel else logits.log_softmax(1)

    def decode(self, outputs: Tensor) -> Tensor:
        logits = self.logits(outputs)
        return logits.sigmoid() if self.multilabel else logits.softmax(1)

    def score(self, predictions: list[Tensor], targets: Any) -> float:
        probabilities = torch.cat(predictions).cpu().numpy()
        if self.multilabel:
            return float(np.mean(((probabilities > 0.5) == targets).all(1)))
        return float(np.mean(probabilities.argmax(1) == targets))
