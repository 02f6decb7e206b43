"""Choosing the tiles or images that stand for a set that is too large to see whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fitvision.structures.label_maps import IGNORED, LabelMap

_SURE = 3  # images of each class, whose views come before all others


def in_order_of_need(
    maps: Sequence[LabelMap], n_views: Sequence[int], taught: np.ndarray | None, seed: int
) -> np.ndarray:
    """Order all the images' views, so that any first part has rare classes and many images.

    Those whose labels were ``taught`` come last.
    """
    rng = np.random.default_rng(seed)
    classes = [{*runs.values.tolist()} - {IGNORED} for runs in maps]
    is_needed, seen = np.zeros(len(maps), bool), Counter[int]()
    for image in rng.permutation(len(maps)):
        is_needed[image] = any(seen[label] < _SURE for label in classes[image])
        seen.update(classes[image])
    turns = np.concatenate([rng.permutation(count) for count in n_views])
    ranks = ~is_needed + (0 if taught is None else 2 * taught)
    return np.lexsort((rng.random(len(turns)), turns, np.repeat(ranks, n_views)))
