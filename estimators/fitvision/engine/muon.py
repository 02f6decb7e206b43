"""Muon (Jordan et al., 2024): momentum whose matrix updates are orthogonalised.

torch's own takes only 2-D weights, and iterates in bfloat16, which most processors emulate.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# The quintic iteration of the paper, which pushes all singular values towards 1.
_A, _B, _C = 3.4445, -4.775, 2.0315


def orthogonalise(matrix: Tensor, iterations: int = 3) -> Tensor:
    """Keep the singular vectors of ``matrix`` and bring its singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, iterations).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(iterations):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=_A)
    return matrix


class Muon(torch.optim.AdamW):
    """Muon for the groups marked ``orthogonal``, and AdamW for the others."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._step_supports_amp_scaling = False  # only the fused AdamW part could unscale

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.param_groups
        for group in groups:
            if group.get("orthogonal"):
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group)
        self.param_groups = [group for group in groups if not group.get("orthogonal")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[weight], group["betas"][0]
        if not state:  # AdamW's loader expects a step count beside every buffer
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        direction = gradient.lerp(state["momentum"].lerp_(gradient, 1 - momentum), momentum)
        # Channels go last, so that a channels-last kernel flattens without a copy.
        direction = direction.movedim(1, -1)
        update = orthogonalise(direction.reshape(len(direction), -1)).reshape(direction.shape)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(update.movedim(-1, 1), alpha=-group["lr"])
