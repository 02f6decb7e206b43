"""Choosing the tiles or images that stand for a set that is too large to see whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fitvision._utils.messages import warn
from fitvision.structures.label_maps import IGNORED, LabelMap

_SURE = 8  # views of each class, which come before all others


def in_order_of_need(
    maps: Sequence[LabelMap], windows: Sequence[np.ndarray], taught: np.ndarray | None, seed: int
) -> np.ndarray:
    """Order all the images' views: first a few of each class, and then one of each image in turn.

    ``windows`` has each image's views as boxes. Those whose labels were ``taught`` come last.
    """
    rng, counts = np.random.default_rng(seed), [len(boxes) for boxes in windows]
    is_needed, seen = [np.zeros(count, bool) for count in counts], Counter[int]()
    for image in rng.permutation(len(maps)):
        runs = maps[image]
        lacking = {label for label in np.unique(runs.values).tolist() if seen[label] < _SURE}
        lacking.discard(IGNORED)
        for view in rng.permutation(counts[image]) if lacking else ():
            box = windows[image][view].tolist()
            if shown := lacking.intersection(runs.window(box, box).values.tolist()):
                is_needed[image][view], lacking = True, lacking - shown
                seen.update(shown)
            if not lacking:
                break
    turns = np.concatenate([rng.permutation(count) for count in counts])
    is_taught = np.repeat(np.zeros(len(maps), bool) if taught is None else taught, counts)
    return np.lexsort((rng.random(len(turns)), turns, is_taught, ~np.concatenate(is_needed)))


def warn_of_sample(kept: int, offered: int, *, training: bool) -> None:
    use = "trains" if training else "validates"
    warn(
        f"This set is large, so fit {use} on {kept:,} of its {offered:,} images or tiles. Give a "
        "longer max_time for more, or set tile_size or image_size for all."
    )
