"""An optimizer step without torch's bookkeeping, which on a small network outweighs the kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as _base


def step(optimizer: Optimizer) -> None:
    """Do what ``optimizer.step()`` does; for a plain fused Adam, by calling its kernel."""
    Stepper(optimizer)()


class Stepper:
    """Takes an optimizer's steps for as long as its gradients stay the same tensors."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._calls: list[tuple[Any, ...]] = []

    def _bind(self) -> None:
        optimizer = self.optimizer
        for group in optimizer.param_groups:
            parameters = group["params"]
            states = [optimizer.state[p] for p in parameters]
            decoupled = type(optimizer) is torch.optim.AdamW or group.get("decoupled_weight_decay")
            kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
            moments = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))
            tensors = parameters, [p.grad for p in parameters], *moments, []
            self._calls.append((kernel, tensors, [state["step"] for state in states], group))

    def __call__(self) -> None:
        if not self._calls:
            if not _is_plain_fused_adam(self.optimizer):
                self.optimizer.step()
                return
            self._bind()
        with torch.no_grad():
            for kernel, tensors, counts, group in self._calls:
                torch._foreach_add_(counts, 1)
                kernel(
                    *tensors,
                    counts,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )


def _is_plain_fused_adam(optimizer: Optimizer) -> bool:
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _base._global_optimizer_pre_hooks,
        _base._global_optimizer_post_hooks,
    )
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or any(hooks):
        return False
    return all(
        group["fused"]
        and not group["amsgrad"]
        and len({(p.dtype, p.device) for p in group["params"]}) == 1
        and all(p.grad is not None and optimizer.state.get(p) for p in group["params"])
        for group in optimizer.param_groups
    )
