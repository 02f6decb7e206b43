"""The extra queries of denoising training, and how they enter a transformers decoder."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn


class NoisyQueries(NamedTuple):
    """(N, queries, …) starts for denoising. ``boxes`` are centres and sides, from 0 to 1.

    Those that are not ``real`` are padding. Each sees only its own of the (queries,) ``groups``.
    ``matches`` is (3, n): the image, the query and the object of those that must find one.
    """

    labels: Tensor
    boxes: Tensor
    real: Tensor
    groups: Tensor
    matches: Tensor


def with_noisy_queries(
    content: Tensor,
    noisy: NoisyQueries,
    decoder: nn.Module,
    args: object,
    kwargs: dict[str, Tensor],
) -> tuple[object, dict[str, Tensor]]:
    """Add them to a decoder's arguments. No other query may see them, as they show the truth."""
    own, anchors = kwargs["inputs_embeds"], kwargs["reference_points"]
    groups = nn.functional.pad(noisy.groups, (own.shape[1], 0), value=-1)
    is_hidden = (groups != groups[:, None]) & (groups >= 0)
    mask = own.new_zeros(is_hidden.shape).masked_fill(is_hidden, -torch.inf)
    return args, {
        **kwargs,
        "inputs_embeds": torch.cat([own, content.to(own.dtype)], 1),
        "reference_points": torch.cat([anchors, noisy.boxes.logit(1e-4).to(anchors.dtype)], 1),
        "encoder_attention_mask": mask,
    }
