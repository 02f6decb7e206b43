"""Learning embeddings in which pictures of one individual lie close together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fitvision.losses.identities import smoothed_cross_entropy, triplet
from fitvision.nets.reid import Branch


@dataclass(frozen=True)
class ReIdentification:
    """Targets are the numbers of identities, (N,)."""

    smoothing: float
    margin: float
    mining: str

    def losses(
        self, branches: Sequence[Branch], features: Sequence[Tensor], targets: Tensor
    ) -> dict[str, Tensor]:
        """Give both losses of each branch, from its features before the neck."""
        losses = {}
        for prefix, branch, pooled in zip(("", "foreground_"), branches, features, strict=False):
            logits = branch.classifier(branch.neck(pooled))
            losses[f"{prefix}identity_loss"] = smoothed_cross_entropy(
                logits, targets, self.smoothing
            )
            losses[f"{prefix}triplet_loss"] = triplet(pooled, targets, self.margin, self.mining)
        return losses
