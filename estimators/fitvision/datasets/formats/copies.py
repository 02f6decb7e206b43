"""Finding the unlabelled images that are another image's file under a second name."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable

from fitvision.datasets.formats.draft_lists import checksum

COPIES = "Left out unlabelled copies of other images"


def copies_among(unlabelled: Iterable[str], labelled: Iterable[str]) -> set[str]:
    """Give those that equal a labelled image, or an unlabelled one that lies less deep.

    The former would contradict that image's labels, or carry it to both sides of a split.
    """
    if not (spare := sorted(set(unlabelled), key=lambda path: (path.count(os.sep), path))):
        return set()
    readable = [path for path in dict.fromkeys([*labelled, *spare]) if os.access(path, os.R_OK)]
    sizes = {path: os.path.getsize(path) for path in readable}
    counts = Counter(sizes.values())
    in_doubt = {sizes[path] for path in spare if path in sizes and counts[sizes[path]] > 1}
    compared = [path for path in readable if sizes[path] in in_doubt]
    firsts = {checksum(path): path for path in reversed(compared)}
    return (set(compared) - set(firsts.values())).intersection(spare)
